"""What the renderers for GPUs share: control flow, and vectors taken apart into scalars.

A GPU thread computes one lane at a time, and only its memory accesses gain from being wide. So a
vector becomes a name for each lane, and memory is read and written as one, two or four words.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from abut.backends.gpu import exact
from abut.backends.gpu.dialect import Address, Dialect, held_as
from abut.backends.gpu.memory import VECTOR_BYTES
from abut.lang import BOOL, F32, F64, I32, U32, U64, Expr, Function, Instruction, Type

ENTRY = "entry_point"
GROUP_SIZE = 128  # for kernels whose threads do not work together

_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "exact_divide": "/",
    "remainder": "%",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shift_left": "<<",
    "shift_right": ">>",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
}


class Renderer(Dialect):
    """A kernel's arguments are a 64-bit byte offset for each pointer, then a word for each other.

    `aligned` says, for each pointer, whether its unmasked vectors lie at multiples of their size.
    """

    def __init__(self, function: Function, aligned: Sequence[bool]) -> None:
        self.function = function
        self.group_size = function.group_size or GROUP_SIZE
        found = function.parameters.items()
        self.pointers = [value for parameter, value in found if parameter.field == "pointer"]
        self.scalars = [value for parameter, value in found if parameter.field != "pointer"]
        self.lines: list[str] = []
        self._unaligned = set(itertools.compress(self.pointers, (not flag for flag in aligned)))
        self._names: dict[Instruction, list[str]] = {}
        self._addresses: dict[Instruction, Address] = {}
        self._numbers = itertools.count()
        self._task: list[str] = []
        self._is_replacing = False

    def body(self) -> str:
        for pointer in self.pointers:
            self._addresses[pointer] = Address(pointer, self.start(pointer))
        for number, scalar in enumerate(self.scalars):
            type = held_as(scalar.type)
            self._names[scalar] = [self.let(type, self._bits(self.word(number), I32, type))]
        if not self.function.awaits_inputs:
            self.await_inputs()
        self._block(self.function.body)
        return "\n".join(self.lines)

    def fresh(self) -> str:
        return f"v{next(self._numbers)}"

    def let(self, type: Type, expression: str, is_mutable: bool = False) -> str:
        name = self.fresh()
        self.lines.append(f"{self.declaration(name, type, is_mutable)} = {expression};")
        return name

    @contextmanager
    def _braces(self, header: str) -> Iterator[None]:
        self.lines.append(f"{header} {{")
        yield
        self.lines.append("}")

    def _lanes(self, value: Instruction) -> list[str]:
        if value.op != "constant":
            return self._names[value]
        numbers = value.detail if isinstance(value.detail, tuple) else [value.detail]
        literals = [self._constant(number, held_as(value.type)) for number in numbers]
        return literals * (value.type.lanes // len(literals))

    def _constant(self, number: float, type: Type) -> str:
        if type == BOOL:
            return "true" if number else "false"
        if type.kind != "float":
            low = -(1 << type.bits - 1) if type.kind == "int" else 0
            return self.literal((int(number) - low) % (1 << type.bits) + low, type)
        with np.errstate(over="ignore"):
            return self.literal(float(np.dtype(f"f{type.itemsize}").type(number)), type)

    def _block(self, body: Sequence[Instruction]) -> None:
        for instruction in body:
            operands = instruction.operands
            match instruction.op:
                case "tasks":
                    self._tasks(instruction)
                case "range":
                    first, stop, step = (self._lanes(operand)[0] for operand in operands)
                    self._names[instruction] = [index := self.fresh()]
                    start = f"{self.declaration(index, I32, True)} = {first}"
                    self._nested(f"for ({start}; {index} < {stop}; {index} += {step})", instruction)
                case "loop":
                    self._nested("for (;;)", instruction)
                case "when":
                    self._nested(f"if ({self._lanes(operands[0])[0]})", instruction)
                case "otherwise":
                    self._nested("else", instruction)
                case "leave":
                    self.lines.append(f"if ({self._lanes(operands[0])[0]}) {{ break; }}")
                case "barrier":
                    self.lines.append(self.BARRIER)
                case "await_inputs":
                    self.await_inputs()
                case "fragment":
                    self.multiply_fragments(instruction.type, *map(self._lanes, operands))
                case "assign":
                    for variable, value in zip(*map(self._lanes, operands), strict=True):
                        self.lines.append(f"{variable} = {value};")
                case "shared" | "advance" | "reinterpret":
                    self._addresses[instruction] = self._address(instruction)
                case "store":
                    self._store(instruction)
                case _:
                    self._names[instruction] = self._value(instruction)

    def _nested(self, header: str, instruction: Instruction) -> None:
        with self._braces(header):
            self._block(instruction.body)

    def _tasks(self, tasks: Instruction) -> None:
        """One task for each group of a kernel that has groups, and else one for each thread."""
        rest = self.GROUP
        if not self.function.group_size:
            rest = f"{self.GROUP} * {self.group_size}u + {self.THREAD}"
        rest, self._task = self.let(U32, rest), []
        first, *others = (self.convert(self._lanes(one)[0], I32, U32) for one in tasks.operands)
        for extent in reversed(others):
            quotient = self.let(U32, f"{rest} / {extent}")
            self._task.insert(0, self.let(U32, f"{rest} - {quotient} * {extent}"))
            rest = quotient
        self._task.insert(0, rest)
        # PoCL miscompiles some barriers under a condition, so there is none where none is needed.
        has_spare = self.HAS_SPARE_GROUPS or not self.function.group_size
        self._nested(f"if ({rest} < {first})" if has_spare else "", tasks)

    def _value(self, instruction: Instruction) -> list[str]:
        operands, type, lanes = instruction.operands, instruction.type, instruction.type.lanes
        match instruction.op:
            case "task":
                return [self.let(I32, self.convert(self._task[instruction.detail], U32, I32))]
            case "thread":
                return [self.let(I32, self.convert(self.THREAD, U32, I32))]
            case "variable":
                zero = self._constant(0, held_as(type))
                return [self.let(held_as(type), zero, True) for _ in range(lanes)]
            case "splat":
                return self._lanes(operands[0]) * lanes
            case "shuffle":
                both = [*self._lanes(operands[0]), *self._lanes(operands[1])]
                return [both[lane] for lane in instruction.detail]
            case "load" | "gather":
                return self._load(instruction)
            case "bitcast" if type.bits != operands[0].type.bits:
                words = self._packed(self._lanes(operands[0]), operands[0].type)
                return self._from_words(words, lanes, type)
        if not self._is_replacing and (
            how := exact.replacement(
                instruction, self.function.is_exact, self.DIVIDES_EXACTLY, self.QUICK_CASTS
            )
        ):
            return self._replaced(instruction, how)
        columns = [self._lanes(operand) for operand in operands]
        if all(operand.op == "constant" for operand in operands):
            # WGSL refuses a constant expression that overflows.
            columns[0] = [self.let(held_as(operands[0].type), one, True) for one in columns[0]]
        expressions = (self._expression(instruction, row) for row in zip(*columns, strict=True))
        return [self.let(held_as(type), expression) for expression in expressions]

    def _replaced(self, instruction: Instruction, how: Callable[..., Expr]) -> list[str]:
        """Renders an instruction as those that `how` records for its operands."""
        instruction.recorder.block, self._is_replacing = [], True
        result = how(*instruction.operands)
        self._block(instruction.recorder.block)
        self._is_replacing = False
        return self._lanes(result)

    def _expression(self, instruction: Instruction, names: Sequence[str]) -> str:
        op, operands, type = instruction.op, instruction.operands, instruction.type.scalar
        source = held_as(operands[0].type)
        match op:
            case "read":
                return names[0]
            case "select" if (
                type.kind == "float" and operands[0].op == "less" and not self.KEEPS_NAN
            ):
                return self.select(names[0], names[1], self._opaque(names[2], held_as(type)))
            case "select":
                return self.select(*names)
            case "rounded":
                return self._opaque(names[0], source) if self.MERGES_FLOATS else names[0]
            case "exp2":
                return self.EXP2.format(names[1]) if self.EXP2 else names[0]
            case "divide" if source == F32:
                return self.QUOTIENT.format(*names)
            case "negate":
                return f"-({names[0]})"
            case "cast":
                return self._wrapped(self.convert(names[0], source, held_as(type)), type)
            case "quick_cast":
                return self.QUICK_CASTS[operands[0].type.scalar, type].format(*names)
            case "bitcast":
                return self._wrapped(self._bits(names[0], source, held_as(type)), type)
            case "abs" | "sqrt" | "floor" | "ceil" | "round" | "fma" | "dot":
                return self.call(op, type, names)
            case "from_neighbour":
                return self.call(op, type, [names[0], str(instruction.detail)])
            case "library":
                return self.call(instruction.detail, type, names)
            case "equal" if source == F32 and operands[0] is operands[1]:
                # Shader compilers assume that a float equals itself.
                return f"({self.reinterpret(names[0], F32, U32)} & 0x7FFFFFFFu) <= 0x7F800000u"
            case "equal" if source == F64 and operands[0] is operands[1]:
                return f"{self.call('abs', F64, names[:1])} <= {self._constant(math.inf, F64)}"
            case "xor" if type == BOOL:
                return f"{names[0]} != {names[1]}"
            case "shift_left" | "shift_right" if _is_number(operands[1]):
                names = [names[0], f"{operands[1].detail}u"]
            case "shift_left" | "shift_right":
                names = [names[0], self.convert(names[1], source, U32)]
        if op not in _OPERATORS:
            raise TypeError(f"a GPU kernel cannot use {op!r}")
        return self._wrapped(f"({names[0]}) {_OPERATORS[op]} ({names[1]})", type)

    def _opaque(self, name: str, type: Type) -> str:
        """The same float, of which the compiler no longer knows how it was made."""
        word = U64 if type == F64 else U32
        zero = self.convert(self.ZERO, U32, word)
        return self._bits(f"{self._bits(name, type, word)} ^ {zero}", word, type)

    def _bits(self, name: str, source: Type, target: Type) -> str:
        return name if source == target else self.reinterpret(name, source, target)

    def _wrapped(self, expression: str, type: Type) -> str:
        """Brings the word that holds a narrow integer back into that integer's range."""
        if type.bits not in (8, 16):
            return expression
        if type.kind == "int":
            return f"(({expression}) << {32 - type.bits}u) >> {32 - type.bits}u"
        return f"({expression}) & {(1 << type.bits) - 1}u"

    def _address(self, pointer: Instruction) -> Address:
        if pointer.op == "shared":
            return Address(pointer, self.start(pointer))
        address = self._addresses[pointer.operands[0]]
        if pointer.op == "reinterpret":
            return address
        index, itemsize = pointer.operands[1], _itemsize(pointer.type)
        if index.op == "constant":
            return address + int(index.detail) * itemsize
        return address._replace(base=self.advance(address, self._lanes(index)[0], itemsize))

    def _pieces(self, address: Address, type: Type, is_masked: bool) -> list[tuple[Address, int]]:
        """The accesses that a vector takes, each with its number of lanes."""
        itemsize = _itemsize(type)
        is_whole = not is_masked and address.root not in self._unaligned
        lanes = min(type.lanes, VECTOR_BYTES // itemsize) if is_whole else 1
        return [(address + first * itemsize, lanes) for first in range(0, type.lanes, lanes)]

    def _load(self, load: Instruction) -> list[str]:
        pointer, *rest = load.operands
        address, type = self._addresses[pointer], load.type
        if load.op == "gather":
            offsets = self._lanes(rest.pop(0))
            bases = (self.advance(address, offset, _itemsize(type)) for offset in offsets)
            pieces = [(address._replace(base=base), 1) for base in bases]
        else:
            pieces = self._pieces(address, type, bool(rest))
        if not rest:
            return [lane for piece in pieces for lane in self._unpacked(*piece, type)]
        held, results = held_as(type), []
        for piece, condition in zip(pieces, self._lanes(rest[0]), strict=True):
            results.append(self.let(held, self._constant(0, held), True))
            with self._braces(f"if ({condition})"):
                self.lines.append(f"{results[-1]} = {self._unpacked(*piece, type)[0]};")
        return results

    def _unpacked(self, address: Address, lanes: int, type: Type) -> list[str]:
        return self._from_words(self.read(address, lanes * _itemsize(type)), lanes, type)

    def _from_words(self, words: Sequence[str], lanes: int, type: Type) -> list[str]:
        held, bits = held_as(type), 8 * _itemsize(type)
        words = [self.let(U32, word) for word in words]
        if bits == 64:
            wide = [self.convert(word, U32, U64) for word in words]
            pairs = zip(wide[::2], wide[1::2], strict=True)
            parts = [self._bits(f"({low} | ({high} << 32u))", U64, held) for low, high in pairs]
        else:
            places = (divmod(lane * bits, 32) for lane in range(lanes))
            shifted = (f"({words[n]} >> {shift}u)" if shift else words[n] for n, shift in places)
            parts = [self._wrapped(self._bits(word, U32, held), type) for word in shifted]
        return [self.let(held, part) for part in parts]

    def _store(self, store: Instruction) -> None:
        pointer, value, *mask = store.operands
        values, type = iter(self._lanes(value)), store.type
        pieces = self._pieces(self._addresses[pointer], type, bool(mask))
        for number, (address, lanes) in enumerate(pieces):
            with self._braces(f"if ({self._lanes(mask[0])[number]})" if mask else ""):
                words = self._packed(list(itertools.islice(values, lanes)), type)
                self.write(address, lanes * _itemsize(type), words)

    def _packed(self, lanes: Sequence[str], type: Type) -> list[str]:
        held, bits = held_as(type), 8 * _itemsize(type)
        if bits == 64:
            wide = [self._bits(lane, held, U64) for lane in lanes]
            return [self.convert(f"({one} >> {n}u)", U64, U32) for one in wide for n in (0, 32)]
        words, each = [self._bits(lane, held, U32) for lane in lanes], 32 // bits
        if bits == 32:
            return words
        parts = [f"(({w} & {(1 << bits) - 1}u) << {n % each * bits}u)" for n, w in enumerate(words)]
        return [" | ".join(parts[first : first + each]) for first in range(0, len(parts), each)]


def _is_number(value: Instruction) -> bool:
    return value.op == "constant" and isinstance(value.detail, int)


def _itemsize(type: Type) -> int:
    return 4 if type.kind == "index" else type.itemsize
