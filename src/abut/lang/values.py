"""Values, pointers and variables. Each operation on one records an instruction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from abut.lang.types import BOOL, I64, INDEX, Type

Operand: TypeAlias = "Expr | int | float"
_Kind = TypeVar("_Kind", bound="Instruction")


class Recorder:
    """Collects instructions in the order in which a kernel function makes them."""

    def __init__(self) -> None:
        self.block: list[Instruction] = []

    def record(
        self, kind: type[_Kind], op: str, type: Type, *operands: Instruction, detail: Any = None
    ) -> _Kind:
        instruction = kind(self, op, type, operands, detail)
        self.block.append(instruction)
        return instruction

    def constant(self, value: float | Sequence[float], type: Type) -> Expr:
        """One number in every lane, or a number for each. Renderers write constants in place."""
        detail = tuple(value) if isinstance(value, Sequence) else value
        return Expr(self, "constant", type, (), detail)

    def convert(self, operand: Operand, type: Type) -> Expr:
        """`operand` as a value of `type`: numbers become constants and scalars fill vectors."""
        if not isinstance(operand, Expr):
            return self.constant(operand, type)
        if operand.type.scalar != type.scalar or operand.type.lanes not in (1, type.lanes):
            raise TypeError(f"expected {type}, found {operand.type}")
        return operand.splat(type.lanes)


class Instruction:
    """What renderers read. Loops and branches hold further instructions in `body`."""

    __slots__ = ("body", "detail", "op", "operands", "recorder", "type")

    def __init__(
        self,
        recorder: Recorder,
        op: str,
        type: Type,
        operands: tuple[Instruction, ...],
        detail: Any,
    ) -> None:
        self.recorder = recorder
        self.op = op
        self.type = type
        self.operands = operands
        self.detail = detail
        self.body: Sequence[Instruction] = ()


def _operator(op: str, *, swapped: bool = False) -> Callable[[Expr, Operand], Expr]:
    def apply(self: Expr, other: Operand) -> Expr:
        return _binary(op, other, self) if swapped else _binary(op, self, other)

    return apply


class Expr(Instruction):
    """A scalar or vector. Integer `//` and `%` truncate, as in C; `>>` keeps a signed sign."""

    __slots__ = ()

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("divide"), _operator("divide", swapped=True)
    __mod__ = _operator("remainder")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    equals, differs = _operator("equal"), _operator("not_equal")

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is not known yet: use k.when() or select()")

    def __neg__(self) -> Expr:
        return self.apply("negate") if self.type.kind == "float" else 0 - self

    def __invert__(self) -> Expr:
        return self ^ (1 if self.type.kind == "bool" else -1)

    def apply(self, function: str) -> Expr:
        """Of floats: "negate", "abs", "sqrt", "floor", "ceil" or "round" (half to even)."""
        return self.recorder.record(Expr, function, self.type, self)

    def cast(self, type: Type) -> Expr:
        """Converts each lane as C does. A float that the integer type cannot hold is undefined."""
        type = type.vector(self.type.lanes)
        return self if type == self.type else self.recorder.record(Expr, "cast", type, self)

    def quick_cast(self, type: Type) -> Expr:
        """Between float32 and a 16-bit float, by the device's own way. It may flush subnormals."""
        return self.recorder.record(Expr, "quick_cast", type.vector(self.type.lanes), self)

    def bitcast(self, type: Type) -> Expr:
        """The same bits, as however many lanes of `type` they make."""
        type = type.vector(self.type.bits * self.type.lanes // type.bits)
        return self if type == self.type else self.recorder.record(Expr, "bitcast", type, self)

    def splat(self, lanes: int) -> Expr:
        if lanes == self.type.lanes:
            return self
        if self.op == "constant":
            return self.recorder.constant(self.detail, self.type.vector(lanes))
        return self.recorder.record(Expr, "splat", self.type.vector(lanes), self)

    def shuffle(self, lanes: Sequence[int], second: Expr | None = None) -> Expr:
        """Picks `lanes` from this vector followed by `second`. One lane gives a scalar."""
        type = self.type.vector(len(lanes))
        other = self if second is None else second
        return self.recorder.record(Expr, "shuffle", type, self, other, detail=tuple(lanes))

    def fold(self, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """Combines a power-of-two number of lanes into one scalar, by halves."""
        value = self
        while (half := value.type.lanes // 2) > 0:
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value


class Pointer(Instruction):
    """An address of elements of `type`. Offsets count elements and need no alignment."""

    __slots__ = ()

    def __add__(self, offset: Expr | int) -> Pointer:
        is_long = isinstance(offset, Expr) and offset.type == I64  # wider than a GPU's index
        index = self.recorder.convert(offset, I64 if is_long else INDEX)
        if _is_constant(index, 0):
            return self
        return self.recorder.record(Pointer, "advance", self.type, self, index)

    def __getitem__(self, offset: Expr | int) -> Expr:
        return self.load(offset)

    def __setitem__(self, offset: Expr | int, value: Operand) -> None:
        self.store(offset, self.recorder.convert(value, self.type))

    def load(self, offset: Expr | int, lanes: int = 1, mask: Expr | None = None) -> Expr:
        """Neighbouring elements. Lanes that `mask` turns off touch no memory and read as zero."""
        masks = () if mask is None else (mask,)
        return self.recorder.record(Expr, "load", self.type.vector(lanes), self + offset, *masks)

    def store(self, offset: Expr | int, value: Expr, mask: Expr | None = None) -> None:
        masks = () if mask is None else (mask,)
        value = self.recorder.convert(value, self.type.vector(value.type.lanes))
        self.recorder.record(Instruction, "store", value.type, self + offset, value, *masks)

    def gather(self, offsets: Expr, mask: Expr | None = None) -> Expr:
        """One element for each lane of `offsets`."""
        masks = () if mask is None else (mask,)
        type = self.type.vector(offsets.type.lanes)
        return self.recorder.record(Expr, "gather", type, self, offsets, *masks)

    def reinterpret(self, type: Type) -> Pointer:
        """The same address with another element type, which WGSL cannot express."""
        return self.recorder.record(Pointer, "reinterpret", type, self)


class Variable(Instruction):
    """A value that changes, such as a sum that a loop adds to."""

    __slots__ = ()

    @property
    def value(self) -> Expr:
        return self.recorder.record(Expr, "read", self.type, self)

    @value.setter
    def value(self, value: Operand) -> None:
        converted = self.recorder.convert(value, self.type)
        self.recorder.record(Instruction, "assign", self.type, self, converted)


def fma(left: Operand, right: Operand, addend: Operand) -> Expr:
    """`left * right + addend`, rounded once where the device can do so."""
    operands = _unify(left, right, addend)
    if operands[0].type.kind != "float":
        return operands[0] * operands[1] + operands[2]
    return operands[0].recorder.record(Expr, "fma", operands[0].type, *operands)


def rounded(value: Expr) -> Expr:
    """A float as it stands. GPU compilers would else merge its operation with later ones."""
    if value.type.kind != "float":
        return value
    return value.recorder.record(Expr, "rounded", value.type, value)


def native_exp2(exponent: Expr, portable: Expr) -> Expr:
    """2 ** exponent, by the device's own instruction if it has one, and else `portable`.

    The instruction is within two units in the last place, and gives zero for a subnormal.
    """
    return exponent.recorder.record(Expr, "exp2", exponent.type, portable, exponent)


def library(function: str, *operands: Expr) -> Expr:
    """A function of floats from C's library, on a target that has a "math library"."""
    values = _unify(*operands)
    return values[0].recorder.record(Expr, "library", values[0].type, *values, detail=function)


def select(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    """Chooses lane by lane. Two plain numbers are taken as indices."""
    if not isinstance(chosen, Expr) and not isinstance(otherwise, Expr):
        chosen = condition.recorder.constant(chosen, INDEX)
    left, right = _unify(chosen, otherwise)
    lanes = max(condition.type.lanes, left.type.lanes)
    operands = (condition.splat(lanes), left.splat(lanes), right.splat(lanes))
    return condition.recorder.record(Expr, "select", left.type.vector(lanes), *operands)


def joined(parts: Sequence[Expr]) -> Expr:
    """One vector of all their lanes. On a CPU they must be alike, and a power of two in number."""
    if len(parts) == 1:
        return parts[0]
    first, second = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return first.shuffle(range(first.type.lanes + second.type.lanes), second)


def maximum(first: Operand, second: Operand) -> Expr:
    """The larger one. A NaN in `first` is kept; one in `second` is not."""
    first, second = _unify(first, second)
    return select(first < second, second, first)


def minimum(first: Operand, second: Operand) -> Expr:
    """The smaller one. A NaN in `first` is kept; one in `second` is not."""
    first, second = _unify(first, second)
    return select(second < first, second, first)


_COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})


def _unify(*operands: Operand) -> list[Expr]:
    values = [operand for operand in operands if isinstance(operand, Expr)]
    widest = max(values, key=lambda value: value.type.lanes)
    return [widest.recorder.convert(operand, widest.type) for operand in operands]


def _is_constant(value: Expr, number: int) -> bool:
    return value.op == "constant" and value.detail == number


def _binary(op: str, first: Operand, second: Operand) -> Expr:
    left, right = _unify(first, second)
    # Unrolled loops are full of `+ 0` and `* 1`. Floats are left alone, for the sake of -0 and NaN.
    if left.type.kind != "float" and op in ("add", "multiply"):
        for one, other in ((left, right), (right, left)):
            if _is_constant(one, 0):
                return other if op == "add" else one
            if op == "multiply" and _is_constant(one, 1):
                return other
    type = BOOL.vector(left.type.lanes) if op in _COMPARISONS else left.type
    return left.recorder.record(Expr, op, type, left, right)
