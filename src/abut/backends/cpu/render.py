"""Renders the kernel language as LLVM IR. `extensions.py` adds what only some processors have."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence

import numpy as np

from abut.lang import BOOL, Function, Instruction, Pointer, Type

ENTRY = "entry_point"
_KERNEL_SIGNATURE = "ptr %words, ptr %bases, i64 %first, i64 %stop, ptr %scratch, ptr %memo"

# The instruction for floats, for signed integers and for unsigned ones.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "sdiv", "udiv"),
    "remainder": ("frem", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
}
_FAMILY = {"float": 0, "int": 1, "index": 1, "uint": 2, "bool": 2}
_INTRINSICS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "round": "rint",
    "fma": "fmuladd",
    "count_ones": "ctpop",
    "trailing_zeros": "cttz",
}


def type_name(type: Type) -> str:
    floats = {16: "half", 32: "float", 64: "double"}
    name = floats[type.bits] if type.kind == "float" else f"i{type.bits}"
    return name if type.lanes == 1 else f"<{type.lanes} x {name}>"


def _suffix(type: Type) -> str:
    name = f"{'f' if type.kind == 'float' else 'i'}{type.bits}"
    return name if type.lanes == 1 else f"v{type.lanes}{name}"


def _literal(value: float | Sequence[float], type: Type) -> str:
    if isinstance(value, Sequence):
        lanes = (f"{type_name(type.scalar)} {_literal(lane, type.scalar)}" for lane in value)
        return f"<{', '.join(lanes)}>"
    if type.lanes > 1:
        return f"splat ({type_name(type.scalar)} {_literal(value, type.scalar)})"
    if type.kind == "float":
        rounded = float(np.dtype(f"f{type.itemsize}").type(value))
        return f"0x{struct.pack('>d', rounded).hex()}"
    half = 1 << (type.bits - 1)
    return str((int(value) + half) % (2 * half) - half)


def _conversion(source: Type, target: Type) -> str:
    signed = _FAMILY[source.kind] == 1
    if source.kind == "float" and target.kind == "float":
        return "fpext" if target.bits > source.bits else "fptrunc"
    if source.kind == "float":
        return "fptosi" if _FAMILY[target.kind] == 1 else "fptoui"
    if target.kind == "float":
        return "sitofp" if signed else "uitofp"
    if target.bits > source.bits:
        return "sext" if signed else "zext"
    return "trunc" if target.bits < source.bits else "bitcast"


class LlvmRenderer:
    def __init__(self, triple: str) -> None:
        self.is_x86 = triple.startswith("x86")
        self.names: dict[Instruction, str] = {}
        self.numbers = itertools.count()
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.exits: list[str] = []
        self.task: list[str] = []
        self.arguments: list[str] = []

    def module(self, function: Function) -> str:
        self.load_parameters(function)
        self.block(function.body)
        signature = ", ".join(self.arguments) or _KERNEL_SIGNATURE
        header = [f"; {function.name}", f"define i64 @{ENTRY}({signature}) nounwind #0 {{"]
        footer = ["ret i64 0", "}", 'attributes #0 = { "min-legal-vector-width"="512" }']
        parts = [*header, *self.allocations, *self.lines, *footer, *self.declarations.values()]
        return "\n".join([*parts, "!0 = !{i32 1}"])

    def load_parameters(self, function: Function) -> None:
        positions = itertools.count()

        def word(type: str) -> str:
            address = self.emit(f"getelementptr i64, ptr %words, i64 {next(positions)}")
            return self.emit(f"load {type}, ptr {address}")

        for parameter, value in function.parameters.items():
            if parameter.field == "pointer":
                slot = self.emit(f"getelementptr ptr, ptr %bases, i64 {word('i64')}")
                base = self.emit(f"load ptr, ptr {slot}")
                self.names[value] = self.emit(f"getelementptr i8, ptr {base}, i64 {word('i64')}")
            else:
                self.names[value] = word(type_name(value.type))

    def block(self, body: Sequence[Instruction]) -> None:
        for position, instruction in enumerate(body):
            following = body[position + 1 : position + 2]
            match instruction.op:
                case "when":
                    paired = following and following[0].op == "otherwise"
                    self.branch(instruction, following[0].body if paired else ())
                case "otherwise":
                    pass
                case "range" | "loop" | "tasks":
                    self.repeat(instruction)
                case _:
                    self.names[instruction] = self.instruction(instruction)

    def emit(self, text: str) -> str:
        name = f"%v{next(self.numbers)}"
        self.lines.append(f"{name} = {text}")
        return name

    def statement(self, text: str) -> str:
        self.lines.append(text)
        return ""

    def allocate(self, type: str) -> str:
        name = f"%v{next(self.numbers)}"
        self.allocations.append(f"{name} = alloca {type}")
        return name

    def label(self) -> str:
        return f"b{next(self.numbers)}"

    def name(self, value: Instruction) -> str:
        return _literal(value.detail, value.type) if value.op == "constant" else self.names[value]

    def typed(self, value: Instruction) -> str:
        return (
            f"{'ptr' if isinstance(value, Pointer) else type_name(value.type)} {self.name(value)}"
        )

    def call(self, function: str, result: str, *arguments: tuple[str, str]) -> str:
        types = ", ".join(type for type, _ in arguments)
        self.declarations[function] = f"declare {result} @{function}({types})"
        text = f"call {result} @{function}({', '.join(map(' '.join, arguments))})"
        return self.statement(text) if result == "void" else self.emit(text)

    def continue_if(self, condition: str, otherwise: str) -> None:
        onward = self.label()
        self.lines += [f"br i1 {condition}, label %{onward}, label %{otherwise}", f"{onward}:"]

    def branch(self, when: Instruction, otherwise: Sequence[Instruction]) -> None:
        other, end = self.label(), self.label()
        self.continue_if(self.name(when.operands[0]), other)
        self.block(when.body)
        self.lines += [f"br label %{end}", f"{other}:"]
        self.block(otherwise)
        self.lines += [f"br label %{end}", f"{end}:"]

    def repeat(self, loop: Instruction) -> None:
        """A loop that tests at its foot, since no pass runs that would rotate it."""
        top, end = self.label(), self.label()
        operands = [self.name(operand) for operand in loop.operands]
        first, stop, step = operands if loop.op == "range" else ("%first", "%stop", "1")
        counter = self.allocate("i64")
        if loop.op == "tasks":
            self.start_tasks(operands)
        if loop.op != "loop":
            self.statement(f"store i64 {first}, ptr {counter}")
            self.continue_if(self.emit(f"icmp slt i64 {first}, {stop}"), end)
        self.lines += [f"br label %{top}", f"{top}:"]
        self.names[loop] = index = self.emit(f"load i64, ptr {counter}")
        self.exits.append(end)
        self.block(loop.body)
        self.exits.pop()
        if loop.op == "tasks":
            self.next_task(operands)
        if loop.op != "loop":
            following = self.emit(f"add nsw i64 {index}, {step}")
            self.statement(f"store i64 {following}, ptr {counter}")
            self.continue_if(self.emit(f"icmp slt i64 {following}, {stop}"), end)
        self.lines += [f"br label %{top}", f"{end}:"]

    def start_tasks(self, extents: Sequence[str]) -> None:
        """Divides once to find the first point of the grid; `next_task` then only counts."""
        self.task = [self.allocate("i64") for _ in extents]
        rest = "%first"
        for digit, extent in zip(reversed(self.task), reversed(extents), strict=True):
            self.statement(f"store i64 {self.emit(f'urem i64 {rest}, {extent}')}, ptr {digit}")
            rest = self.emit(f"udiv i64 {rest}, {extent}")

    def next_task(self, extents: Sequence[str]) -> None:
        end = self.label()
        for digit, extent in zip(reversed(self.task), reversed(extents), strict=True):
            following = self.emit(f"add i64 {self.emit(f'load i64, ptr {digit}')}, 1")
            self.statement(f"store i64 {following}, ptr {digit}")
            self.continue_if(self.emit(f"icmp eq i64 {following}, {extent}"), end)
            self.statement(f"store i64 0, ptr {digit}")
        self.lines += [f"br label %{end}", f"{end}:"]

    def instruction(self, instruction: Instruction) -> str:
        op, operands, type = instruction.op, instruction.operands, type_name(instruction.type)
        if op in _BINARY:
            opcode = _BINARY[op][_FAMILY[operands[0].type.kind]]
            return self.emit(f"{opcode} {self.typed(operands[0])}, {self.name(operands[1])}")
        if op in _INTRINSICS:
            function = f"llvm.{_INTRINSICS[op]}.{_suffix(instruction.type)}"
            flags = [("i1", "true")] * (op == "trailing_zeros")  # that zero need have no answer
            return self.call(function, type, *((type, self.name(x)) for x in operands), *flags)
        match op:
            case "rounded":  # LLVM merges nothing unless it is told to
                return self.name(operands[0])
            case "exp2":
                return self.name(operands[0])
            case "negate":
                return self.emit(f"fneg {self.typed(operands[0])}")
            case "select":
                return self.emit(f"select {', '.join(map(self.typed, operands))}")
            case "cast":
                opcode = _conversion(operands[0].type, instruction.type)
                return self.emit(f"{opcode} {self.typed(operands[0])} to {type}")
            case "bitcast":
                return self.emit(f"bitcast {self.typed(operands[0])} to {type}")
            case "splat":
                single = self.emit(f"insertelement {type} poison, {self.typed(operands[0])}, i32 0")
                lanes = f"<{instruction.type.lanes} x i32> zeroinitializer"
                return self.emit(f"shufflevector {type} {single}, {type} poison, {lanes}")
            case "shuffle":
                return self.shuffle(instruction)
            case "lookup":
                return self.lookup(instruction)
            case "library":
                return self.library(instruction)
            case "task":
                return self.emit(f"load i64, ptr {self.task[instruction.detail]}")
            case "leave":
                self.continue_if(self.emit(f"xor {self.typed(operands[0])}, true"), self.exits[-1])
                return ""
        return self.memory(instruction)

    def as_vector(self, value: Instruction) -> tuple[str, str]:
        """Type and name, with a scalar made a vector of one lane."""
        if value.type.lanes > 1:
            return type_name(value.type), self.name(value)
        type = f"<1 x {type_name(value.type)}>"
        return type, self.emit(f"bitcast {self.typed(value)} to {type}")

    def from_vector(self, name: str, type: Type) -> str:
        if type.lanes > 1:
            return name
        return self.emit(f"extractelement <1 x {type_name(type)}> {name}, i32 0")

    def shuffle(self, instruction: Instruction) -> str:
        vectors = ", ".join(" ".join(self.as_vector(value)) for value in instruction.operands)
        lanes = ", ".join(f"i32 {lane}" for lane in instruction.detail)
        result = self.emit(f"shufflevector {vectors}, <{instruction.type.lanes} x i32> <{lanes}>")
        return self.from_vector(result, instruction.type)

    def lookup(self, instruction: Instruction) -> str:
        """Lane by lane, which LLVM recognises as one shuffle if the processor has it."""
        vector, lanes = instruction.operands
        type, result = vector.type, "poison"
        for lane in range(type.lanes):
            index = self.emit(f"extractelement {self.typed(lanes)}, i32 {lane}")
            index = f"{type_name(lanes.type.scalar)} {index}"
            value = self.emit(f"extractelement {self.typed(vector)}, {index}")
            value = f"{type_name(type.scalar)} {value}"
            result = self.emit(f"insertelement {type_name(type)} {result}, {value}, i32 {lane}")
        return result

    def library(self, instruction: Instruction) -> str:
        """A function of C's, lane by lane."""
        type, function = instruction.type, instruction.detail + "f" * (instruction.type.bits == 32)
        scalar, result = type_name(type.scalar), "poison"
        vectors = [" ".join(self.as_vector(operand)) for operand in instruction.operands]
        for lane in range(type.lanes):
            numbers = (self.emit(f"extractelement {one}, i32 {lane}") for one in vectors)
            value = self.call(function, scalar, *((scalar, number) for number in numbers))
            whole = f"<{type.lanes} x {scalar}> {result}"
            result = self.emit(f"insertelement {whole}, {scalar} {value}, i32 {lane}")
        return self.from_vector(result, type)

    def memory(self, instruction: Instruction) -> str:
        operands, type = instruction.operands, type_name(instruction.type)
        match instruction.op, len(operands):
            case "variable", _:
                return self.allocate(type)
            case "local", _:
                return self.allocate(f"[{instruction.detail} x {type}], align 64")
            case "read", _:
                return self.emit(f"load {type}, ptr {self.name(operands[0])}")
            case "assign", _:
                variable, value = operands
                return self.statement(f"store {self.typed(value)}, ptr {self.name(variable)}")
            case "advance", _:
                return self.emit(f"getelementptr {type}, {', '.join(map(self.typed, operands))}")
            case "reinterpret", _:
                return self.name(operands[0])
            case "load", 1:
                return self.emit(f"load {type}, {self.typed(operands[0])}, align 1")
            case "store", 2:
                pointer, stored = map(self.typed, operands)
                return self.statement(f"store {stored}, {pointer}, align 1")
            case "load" | "store" | "gather", _:
                return self.masked(instruction)
        return self.cpu_only(instruction)

    def masked(self, instruction: Instruction) -> str:
        op, (pointer, *rest), type = instruction.op, instruction.operands, instruction.type
        vector = f"<{type.lanes} x {type_name(type.scalar)}>"
        function = f"llvm.masked.{op}.v{type.lanes}{_suffix(type.scalar)}"
        address, alignment = ("ptr", self.name(pointer)), ("i32", "1")
        if op == "store":
            value, mask = map(self.as_vector, rest)
            return self.call(f"{function}.p0", "void", value, address, alignment, mask)
        if op == "gather":
            offsets = " ".join(self.as_vector(rest.pop(0)))
            each = f"getelementptr {type_name(type.scalar)}, {self.typed(pointer)}, {offsets}"
            address = (f"<{type.lanes} x ptr>", self.emit(each))
            function += f".v{type.lanes}p0"
            alignment = ("i32", str(type.itemsize))
        else:
            function += ".p0"
        mask = self.as_vector(
            rest[0] if rest else pointer.recorder.constant(1, BOOL).splat(type.lanes)
        )
        loaded = self.call(function, vector, address, alignment, mask, (vector, "zeroinitializer"))
        return self.from_vector(loaded, type)

    def cpu_only(self, instruction: Instruction) -> str:
        typed = [self.typed(operand) for operand in instruction.operands]
        match instruction.op:
            case "argument":
                self.arguments.append(f"i64 %argument{instruction.detail}")
                return f"%argument{instruction.detail}"
            case "scratch" | "memo" | "bases":
                return f"%{instruction.op}"
            case "return":
                return self.statement(f"ret {typed[0]}\n{self.label()}:")
            case "call" if instruction.detail:
                words = (("i64", self.name(word)) for word in instruction.operands)
                return self.call(instruction.detail, type_name(instruction.type), *words)
            case "call":
                function = self.emit(f"inttoptr {typed[0]} to ptr")
                result = type_name(instruction.type)
                return self.emit(f"call {result} {function}({', '.join(typed[1:])})")
            case "pointer":
                return self.emit(f"inttoptr {typed[0]} to ptr")
            case "address":
                return self.emit(f"ptrtoint {typed[0]} to i64")
            case "prefetch":
                address = ("ptr", self.name(instruction.operands[0]))
                hints = [("i32", str(hint)) for hint in (0, 4 - instruction.detail, 1)]
                return self.call("llvm.prefetch.p0", "void", address, *hints)
            case "stream":
                size = instruction.type.itemsize * instruction.type.lanes
                return self.statement(
                    f"store {typed[1]}, {typed[0]}, align {size}, !nontemporal !0"
                )
            case "fence" if self.is_x86:
                return self.call("llvm.x86.sse.sfence", "void")
            case "fence":
                return self.statement("fence seq_cst")
            case "pause" if self.is_x86:
                return self.call("llvm.x86.sse2.pause", "void")
            case "pause":
                return self.call("llvm.aarch64.isb", "void", ("i32", "15"))
            case "acquire":
                return self.emit(f"load atomic i64, {typed[0]} acquire, align 8")
            case "release":
                return self.statement(f"store atomic {typed[1]}, {typed[0]} release, align 8")
            case "atomic_add":
                return self.emit(f"atomicrmw add {typed[0]}, {typed[1]} seq_cst")
            case "swap_if":
                pair = self.emit(f"cmpxchg {', '.join(typed)} seq_cst seq_cst")
                return self.emit(f"extractvalue {{ i64, i1 }} {pair}, 1")
        raise TypeError(f"a CPU kernel cannot use {instruction.op!r}")
