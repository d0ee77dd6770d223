"""Renders the instructions that each family of processors spells in its own way."""

from __future__ import annotations

from collections.abc import Sequence

from abut.backends.cpu.processor import Processor
from abut.backends.cpu.render import LlvmRenderer, type_name
from abut.lang import BF16, I16, U8, U32, Fragment, Function, Instruction, Type

_WORD_PAIRS = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}
_AMX = {
    "configure": "ldtilecfg",
    "clear": "tilezero",
    "load": "tileloadd64",
    "store": "tilestored64",
}
_AMX_PRODUCTS = {U8: "tdpbusd", BF16: "tdpbf16ps"}
_PACKS = {128: "sse2.{}.128", 256: "avx2.{}", 512: "avx512.{}.512"}


def render(function: Function, processor: Processor) -> str:
    """A module whose one function, `ENTRY`, is a routine or a kernel.

    A kernel runs the tasks from `first` to `stop`. `words` holds its parameters in order; a pointer
    takes two, an index into `bases` and a byte offset.
    """
    return _Extended(processor).module(function)


class _Extended(LlvmRenderer):
    def __init__(self, processor: Processor) -> None:
        super().__init__(processor.triple)
        self.lanes, self.shuffles_bytes = (
            processor.vector_bytes // 4,
            "avx512vbmi" in processor.features,
        )

    def instruction(self, instruction: Instruction) -> str:
        operands = instruction.operands
        match instruction.op:
            case "dot":
                return self.dot(instruction)
            case "cast" | "quick_cast" if BF16 in (x.type.scalar for x in (instruction, *operands)):
                return self.cast_bfloat(instruction)
            case "saturate":
                return self.saturate(instruction)
            case "gather" if instruction.detail is not None and self.shuffles_bytes:
                return self.translate(instruction)
            case "fragment":
                return self.fragment(instruction)
        return super().instruction(instruction)

    def fragment(self, instruction: Instruction) -> str:
        name = _AMX.get(instruction.detail) or _AMX_PRODUCTS[instruction.type]
        arguments = (
            ("i8", str(x.detail)) if isinstance(x, Fragment) else self.typed(x).partition(" ")[::2]
            for x in instruction.operands
        )
        return self.call(f"llvm.x86.{name}", "void", *arguments)

    def pick(self, vector: tuple[str, str], lanes: Sequence[int]) -> str:
        indices = ", ".join(f"i32 {lane}" for lane in lanes)
        order = f"<{len(lanes)} x i32> <{indices}>"
        return self.emit(f"shufflevector {' '.join(vector)}, {vector[0]} poison, {order}")

    def recast(self, vector: tuple[str, str], type: Type) -> tuple[str, str]:
        return type_name(type), self.emit(f"bitcast {' '.join(vector)} to {type_name(type)}")

    def dot(self, instruction: Instruction) -> str:
        lanes, operand = instruction.type.lanes, instruction.detail
        left, right, sums = map(self.as_vector, instruction.operands)
        if operand == U8:
            return self.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", sums[0], sums, left, right)
        if operand == BF16:
            pairs = f"<{2 * lanes} x bfloat>"
            halves = (
                (pairs, self.emit(f"bitcast {' '.join(x)} to {pairs}")) for x in (right, left)
            )
            return self.call(f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}", sums[0], sums, *halves)
        narrow = operand.vector(lanes * 32 // operand.bits)
        factors = [self.recast(words, narrow) for words in (left, right)]
        if operand != I16:
            return self.call("llvm.aarch64.neon.sdot.v4i32.v16i8", sums[0], sums, *factors)
        if self.is_x86:
            pairs = self.call(f"llvm.x86.{_WORD_PAIRS[32 * lanes]}", sums[0], *factors)
        else:
            wide = f"<{narrow.lanes} x i32>"
            one, other = (self.emit(f"sext {' '.join(factor)} to {wide}") for factor in factors)
            products = (wide, self.emit(f"mul {wide} {one}, {other}"))
            even, odd = (self.pick(products, range(first, narrow.lanes, 2)) for first in (0, 1))
            pairs = self.emit(f"add {sums[0]} {even}, {odd}")
        return self.emit(f"add {' '.join(sums)}, {pairs}")

    def cast_bfloat(self, instruction: Instruction) -> str:
        """It is held as its bits. To make one takes AVX-512's instruction for that."""
        (value,), type = instruction.operands, instruction.type
        if type.scalar != BF16:
            words = type_name(U32.vector(type.lanes))
            bits = self.emit(f"zext {self.typed(value)} to {words}")
            places = self.name(value.recorder.constant(16, U32.vector(type.lanes)))
            return self.recast((words, self.emit(f"shl {words} {bits}, {places}")), type)[1]
        narrow = "bfloat" if type.lanes == 1 else f"<{type.lanes} x bfloat>"
        if type.lanes == 32:  # LLVM would narrow each half alone
            parts = [self.pick(self.as_vector(value), range(n, n + 16)) for n in (16, 0)]
            halves = (("<16 x float>", part) for part in parts)
            rounded = self.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", narrow, *halves)
        else:
            rounded = self.emit(f"fptrunc {self.typed(value)} to {narrow}")
        return self.recast((narrow, rounded), type)[1]

    def saturate(self, instruction: Instruction) -> str:
        (value,), type = instruction.operands, instruction.type
        wide, name = type_name(value.type), self.name(value)
        if self.is_x86 and type.bits == 8 and type.lanes / self.lanes in (1, 2, 4):
            return self.pack((wide, name), type, self.lanes)
        low = -(1 << type.bits - 1) * (type.kind == "int")
        for function, bound in (("smax", low), ("smin", low + (1 << type.bits) - 1)):
            limit = self.name(value.recorder.constant(bound, value.type))
            function = f"llvm.{function}.{f'v{type.lanes}' * (type.lanes > 1)}i32"
            name = self.call(function, wide, (wide, name), (wide, limit))
        return self.emit(f"trunc {wide} {name} to {type_name(type)}")

    def pack(self, words: tuple[str, str], type: Type, lanes: int) -> str:
        """Up to four vectors become one. LLVM would narrow each alone, in three times the steps."""

        def packed(name: str, result: Type, *pair: tuple[str, str]) -> tuple[str, str]:
            function = f"llvm.x86.{_PACKS[32 * lanes].format(name)}"
            return type_name(result), self.call(function, type_name(result), pair[0], pair[-1])

        vector, halves = f"<{lanes} x i32>", I16.vector(2 * lanes)
        parts = [
            (vector, self.pick(words, range(n, n + lanes))) for n in range(0, type.lanes, lanes)
        ]
        pairs = [packed("packssdw", halves, *parts[n : n + 2]) for n in range(0, len(parts), 2)]
        mixed = packed(
            "packsswb" if type.kind == "int" else "packuswb", U8.vector(4 * lanes), *pairs
        )
        # Each 128 bits now hold four bytes from each part.
        order = [n % lanes // 4 * 16 + n // lanes * 4 + n % 4 for n in range(type.lanes)]
        return self.pick(mixed, order)

    def translate(self, gather: Instruction) -> str:
        """Each shuffle picks from half of the table, by the low seven bits."""
        table, lanes, whole = self.name(gather.operands[0]), gather.type.lanes, "<64 x i8>"
        indices = (whole, self.pick(self.as_vector(gather.detail), [*range(lanes)] * (64 // lanes)))
        places = (self.emit(f"getelementptr i8, ptr {table}, i64 {64 * n}") for n in range(4))
        rows = [(whole, self.emit(f"load {whole}, ptr {place}, align 1")) for place in places]
        low, high = (
            self.call("llvm.x86.avx512.vpermi2var.qi.512", whole, rows[n], indices, rows[n + 1])
            for n in (0, 2)
        )
        is_high = self.emit(f"icmp slt {' '.join(indices)}, zeroinitializer")
        found = self.emit(f"select <64 x i1> {is_high}, {whole} {high}, {whole} {low}")
        return self.from_vector(self.pick((whole, found), range(lanes)), gather.type)
