"""Renders the kernel language as WGSL.

WGSL has no pointers to cast, so an address is a count of bytes, and a memory is bound once for each
width at which the kernel reaches it. Bytes and halves are written with atomics, since another
thread may own the rest of their word.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from abut.backends.gpu.dialect import Address
from abut.backends.gpu.render import ENTRY, Renderer
from abut.ir.spec import ceil_divide
from abut.lang import BOOL, F16, F32, I32, I64, U32, U64, Function, Instruction, Type

_ELEMENTS = {4: "u32", 8: "vec2<u32>", 16: "vec4<u32>"}
_ATOMIC = "atomic<u32>"
# pack2x16float may round towards zero, and gives anything for what float16 cannot hold.
_TO_HALF = """fn to_half(x: f32) -> u32 {
let bits = bitcast<u32>(x);
let size = bits & 0x7FFFFFFFu;
let nearest = bitcast<f32>((bits + 0xFFFu + ((bits >> 13u) & 1u)) & 0xFFFFE000u);
let beyond = ((bits >> 16u) & 0x8000u) | select(0x7C00u, 0x7E00u, size > 0x7F800000u);
return select(pack2x16float(vec2(nearest, 0.0)), beyond, size >= 0x477FF000u);
}"""


class BoundMemory(NamedTuple):
    """Pointers into the same one share their bindings."""

    number: int
    is_written: bool


class Shader(NamedTuple):
    source: str
    bindings: list[BoundMemory]  # from 1 on; binding 0 holds the arguments


def render(function: Function, aligned: Sequence[bool], memories: Sequence[BoundMemory]) -> Shader:
    return _Wgsl(function, aligned, memories).shader()


def _name(type: Type) -> str:
    return "bool" if type == BOOL else f"{type.kind[0]}{type.bits}"


class _Wgsl(Renderer):
    GROUP, THREAD = "(group.y * groups.x + group.x)", "thread"
    BARRIER = "workgroupBarrier();"
    ZERO = "group.z"
    QUICK_CASTS: ClassVar = {(F16, F32): "unpack2x16float({}).x", (F32, F16): "to_half({})"}
    KEEPS_NAN, HAS_SPARE_GROUPS = False, True

    def __init__(
        self, function: Function, aligned: Sequence[bool], memories: Sequence[BoundMemory]
    ):
        super().__init__(function, aligned)
        self._memories = dict(zip(self.pointers, memories, strict=True))
        self._bindings: dict[tuple[BoundMemory, str], str] = {}
        self._shared: dict[Instruction, tuple[str, int]] = {}  # a name, and bytes in an element

    def shader(self) -> Shader:
        body = self.body()
        vectors = ceil_divide(2 * len(self.pointers) + len(self.scalars), 4)
        lines = [
            f"// {self.function.name}",
            f"@group(0) @binding(0) var<uniform> arguments: array<vec4<i32>, {vectors}>;",
        ]
        for number, ((memory, element), name) in enumerate(self._bindings.items(), 1):
            space = f"storage, {'read_write' if memory.is_written else 'read'}"
            lines.append(f"@group(0) @binding({number}) var<{space}> {name}: array<{element}>;")
        for root, (name, nbytes) in self._shared.items():
            count = root.detail * root.type.itemsize // nbytes
            lines.append(f"var<workgroup> {name}: array<{_ELEMENTS[nbytes]}, {count}>;")
        lines += [
            "fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }",
            *[_TO_HALF] * ("to_half(" in body),
            f"@compute @workgroup_size({self.group_size}) fn {ENTRY}(",
            "@builtin(workgroup_id) group: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>,",
            "@builtin(local_invocation_index) thread: u32) {",
        ]
        return Shader("\n".join([*lines, body, "}"]), [memory for memory, _ in self._bindings])

    def declaration(self, name: str, type: Type, is_mutable: bool) -> str:
        return f"{'var' if is_mutable else 'let'} {name}: {_name(type)}"

    def literal(self, value: float, type: Type) -> str:
        if type.bits == 64 and type.kind != "float" and not -(2**63) < value < 2**63:
            # No literal without a type reaches so far.
            bits = f"{int(value) % 2**64}lu"
            return bits if type.kind == "uint" else "(-9223372036854775807li - 1li)"
        if math.isfinite(value):
            return f"{_name(type)}({value!r})"
        # A constant expression may be neither infinite nor NaN, but a call is not one.
        return f"{_name(type)}(from_bits({int.from_bytes(struct.pack('>f', value))}u))"

    def convert(self, name: str, source: Type, target: Type) -> str:
        if (source, target) in ((U32, I64), (I32, U64)):  # Naga would extend by the target's sign
            name = f"{_name(U64 if source == U32 else I64)}({name})"
        return name if source == target else f"{_name(target)}({name})"

    def reinterpret(self, name: str, source: Type, target: Type) -> str:
        return f"bitcast<{_name(target)}>({name})"

    def select(self, condition: str, chosen: str, otherwise: str) -> str:
        return f"select({otherwise}, {chosen}, {condition})"

    def call(self, function: str, type: Type, operands: Sequence[str]) -> str:
        if function == "dot":
            return "dot4I8Packed(bitcast<u32>({}), bitcast<u32>({})) + {}".format(*operands)
        return f"{function}({', '.join(operands)})"

    def word(self, number: int) -> str:
        return self._argument(2 * len(self.pointers) + number)

    def _argument(self, number: int) -> str:
        return f"arguments[{number // 4}][{number % 4}]"

    def start(self, root: Instruction) -> str:
        first = "0" if root.op == "shared" else self._argument(2 * self.pointers.index(root))
        return self.let(I32, first)

    def advance(self, address: Address, index: str, itemsize: int) -> str:
        return self.let(I32, f"{address.base} + {index} * {itemsize}")

    def read(self, address: Address, nbytes: int) -> list[str]:
        element = self._element(address, max(nbytes, 4))
        if nbytes <= 4:
            return [element if nbytes == 4 else f"{element} >> {self._shift(address)}"]
        self.lines.append(f"let {(name := self.fresh())} = {element};")
        return [f"{name}.{field}" for field in "xyzw"[: nbytes // 4]]

    def write(self, address: Address, nbytes: int, words: Sequence[str]) -> None:
        if nbytes >= 4:
            value = f"{_ELEMENTS[nbytes]}({', '.join(words)})"
            self.lines.append(f"{self._element(address, nbytes)} = {value};")
            return
        element, shift = self._element(address, 4, is_atomic=True), self._shift(address)
        self.lines += [
            f"atomicAnd(&{element}, ~({(1 << 8 * nbytes) - 1}u << {shift}));",
            f"atomicOr(&{element}, ({words[0]}) << {shift});",
        ]

    def _shift(self, address: Address) -> str:
        return self.let(U32, f"(u32({address.base} + {address.offset}) & 3u) * 8u")

    def _element(self, address: Address, nbytes: int, is_atomic: bool = False) -> str:
        """The element of `nbytes` that holds an address."""
        root, base, offset = address
        if root.op == "shared":
            name, first_width = self._shared.setdefault(root, (f"tile{len(self._shared)}", nbytes))
            if first_width != nbytes or is_atomic:
                raise TypeError("a shared array must be reached by whole words, at one width")
        else:
            key = (self._memories[root], _ATOMIC if is_atomic else _ELEMENTS[nbytes])
            name = self._bindings.setdefault(key, f"memory{len(self._bindings)}")
        whole, rest = divmod(offset, nbytes)
        return f"{name}[(({base} + {rest}) >> {nbytes.bit_length() - 1}u) + {whole}]"
