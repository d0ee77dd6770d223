"""Renders the kernel language as OpenCL C or CUDA C, which differ in a few spellings."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import ClassVar

from abut.backends.gpu.dialect import Address
from abut.backends.gpu.render import ENTRY, Renderer
from abut.lang import BF16, BOOL, F16, F32, U32, Function, Instruction, Type

_MEMORY_TYPES = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}
_FUNCTIONS = {"abs": "fabs", "round": "rint", "dot": "dot_bytes"}
# Functions that a kernel's source gets if it calls them.
_OPENCL_DOT = """int dot_bytes(int left, int right, int sum) {
#if defined(__opencl_c_integer_dot_product_4x8bit_packed)
return sum + dot_4x8packed_ss_int((uint)left, (uint)right);
#elif defined(__NV_CL_C_VERSION)
asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(left), "r"(right));
return sum;
#else
int4 terms = convert_int4(as_char4(left)) * convert_int4(as_char4(right));
return sum + terms.x + terms.y + terms.z + terms.w;
#endif
}
"""
_OPENCL_HELPERS = (
    _OPENCL_DOT,
    "float from_half(ushort bits) { return vload_half(0, (__private half *)&bits); }\n",
    "uint to_half(float x) { ushort bits; vstore_half_rte(x, 0, (__private half *)&bits); "
    "return bits; }\n",
)
_CUDA_HELPERS = (
    'float quick_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }\n',
    'float quotient(float x, float y) { asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); '
    "return x; }\n",
    'float from_half(unsigned short bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : '
    '"h"(bits)); return x; }\n',
    'unsigned to_half(float x) { unsigned short bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : '
    '"f"(x)); return bits; }\n',
    """unsigned to_bfloat(float x) {
#if __CUDA_ARCH__ >= 800
unsigned short bits; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits;
#else
unsigned bits = __float_as_uint(x); return x == x ? bits + 0x7FFF + (bits >> 16 & 1) >> 16 : 0x7FC0;
#endif
}
""",
)
_PRODUCT_SHAPES = {F16: ("k16", "f16"), BF16: ("k16", "bf16"), F32: ("k8", "tf32")}


def _called(helpers: Sequence[str], source: str) -> list[str]:
    return [one for one in helpers if one.partition("(")[0].split()[-1] + "(" in source]


class _C(Renderer):
    LONG: str
    GLOBAL: str  # the qualifiers of a pointer to each kind of memory
    SHARED: str
    VECTOR: str  # makes a vector of `type` from `words`
    QUICK_CASTS: ClassVar = {(F16, F32): "from_half({})", (F32, F16): "to_half({})"}

    def __init__(self, function: Function, aligned: Sequence[bool]) -> None:
        super().__init__(function, aligned)
        self.shared_arrays: list[str] = []

    def source(self, header: str, parameters: Sequence[str]) -> str:
        body = self.body()
        fields = f"{self.LONG} offsets[{len(self.pointers)}]; int words[{len(self.scalars)}];"
        lines = [f"// {self.function.name}", f"typedef struct {{ {fields} }} Arguments;"]
        signature = ", ".join(["const Arguments arguments", *parameters])
        return "\n".join(
            [*lines, f"{header} {ENTRY}({signature}) {{", *self.shared_arrays, body, "}"]
        )

    def type_name(self, type: Type) -> str:
        if type.kind == "float":
            return "float" if type == F32 else "double"
        integer = "int" if type.bits == 32 else self.LONG
        return "bool" if type == BOOL else integer if type.kind == "int" else f"unsigned {integer}"

    def pointer_type(self, root: Instruction, element: str = "char") -> str:
        if root.op == "shared":
            return f"{self.SHARED}{element} *"
        return f"{self.GLOBAL}{'' if root.detail.writable else 'const '}{element} *"

    def declaration(self, name: str, type: Type, is_mutable: bool) -> str:
        return f"{self.type_name(type)} {name}"

    def literal(self, value: float, type: Type) -> str:
        if type.kind != "float":
            return f"(({self.type_name(type)}){value}{'u' * (type.kind == 'uint')})"
        if math.isfinite(value):
            return f"({value!r}{'f' * (type == F32)})"
        bits = f"{int.from_bytes(struct.pack('>f', value))}u"
        return self.convert(self.reinterpret(bits, U32, F32), F32, type)

    def convert(self, name: str, source: Type, target: Type) -> str:
        return name if source == target else f"(({self.type_name(target)}){name})"

    def select(self, condition: str, chosen: str, otherwise: str) -> str:
        return f"{condition} ? {chosen} : {otherwise}"

    def call(self, function: str, type: Type, operands: Sequence[str]) -> str:
        return f"{_FUNCTIONS.get(function, function)}({', '.join(operands)})"

    def word(self, number: int) -> str:
        return f"arguments.words[{number}]"

    def start(self, root: Instruction) -> str:
        if root.op != "shared":
            number = self.pointers.index(root)
            return self._pointer(root, f"{self.memory(number)} + arguments.offsets[{number}]")
        name, vectors = self.fresh(), -(-root.detail * root.type.itemsize // 16)
        self.shared_arrays.append(f"{self.SHARED or '__shared__ '}uint4 {name}[{vectors}];")
        return self._pointer(root, f"({self.pointer_type(root)}){name}")

    def memory(self, number: int) -> str:
        return f"memory{number}"

    def advance(self, address: Address, index: str, itemsize: int) -> str:
        root = address.root
        typed = f"({self.pointer_type(root, _MEMORY_TYPES[itemsize])}){address.base}"
        return self._pointer(root, f"({self.pointer_type(root)})({typed} + {index})")

    def _pointer(self, root: Instruction, expression: str) -> str:
        self.lines.append(f"{self.pointer_type(root)}{(name := self.fresh())} = {expression};")
        return name

    def _element(self, address: Address, nbytes: int) -> str:
        pointer = self.pointer_type(address.root, _MEMORY_TYPES[nbytes])
        return f"*({pointer})({address.base} + {address.offset})"

    def read(self, address: Address, nbytes: int) -> list[str]:
        if nbytes <= 4:
            return [self._element(address, nbytes)]
        name = self.fresh()
        self.lines.append(f"{_MEMORY_TYPES[nbytes]} {name} = {self._element(address, nbytes)};")
        return [f"{name}.{field}" for field in "xyzw"[: nbytes // 4]]

    def write(self, address: Address, nbytes: int, words: Sequence[str]) -> None:
        value = ", ".join(words)
        if nbytes > 4:
            value = self.VECTOR.format(type=_MEMORY_TYPES[nbytes], words=value)
        self.lines.append(f"{self._element(address, nbytes)} = {value};")


class OpenClC(_C):
    """The kernel takes the arguments, and then a buffer for each pointer."""

    GROUP, THREAD = "(unsigned)get_group_id(0)", "(unsigned)get_local_id(0)"
    ZERO = "(unsigned)get_group_id(2)"
    BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
    LONG, GLOBAL, SHARED, VECTOR = "long", "__global ", "__local ", "({type})({words})"

    def render(self) -> str:
        header = f"__kernel __attribute__((reqd_work_group_size({self.group_size}, 1, 1))) void"
        buffers = [f"{self.pointer_type(p)}restrict memory{n}" for n, p in enumerate(self.pointers)]
        source = self.source(header, buffers)
        return "".join(_called(_OPENCL_HELPERS, source)) + source

    def reinterpret(self, name: str, source: Type, target: Type) -> str:
        return f"as_{self.type_name(target).replace('unsigned ', 'u')}({name})"


class CudaC(_C):
    """The kernel takes the arguments, an address for each pointer, and `table_bytes` of tables.

    The pointers that are `carried` lie in those tables instead. A kernel that `overlaps` starts
    while the one before it still runs, and lets the next one start once that has ended.
    """

    GROUP, THREAD = "blockIdx.x", "threadIdx.x"
    ZERO, DIVIDES_EXACTLY, MERGES_FLOATS = "blockIdx.z", True, False
    EXP2, QUOTIENT = "quick_exp2({})", "quotient({}, {})"
    BARRIER = "__syncthreads();"
    LONG, GLOBAL, SHARED, VECTOR = "long long", "", "", "make_{type}({words})"
    QUICK_CASTS: ClassVar = _C.QUICK_CASTS | {(F32, BF16): "to_bfloat({})"}

    def __init__(
        self,
        function: Function,
        aligned: Sequence[bool],
        carried: Sequence[bool],
        overlaps: bool,
        table_bytes: int,
    ) -> None:
        super().__init__(function, aligned)
        self._carried, self._overlaps, self._table_bytes = carried, overlaps, table_bytes

    def render(self) -> str:
        header = f'extern "C" __global__ void __launch_bounds__({self.group_size})'
        # The compiler would move loads through a restricted pointer ahead of the wait.
        restrict = "" if self._overlaps else "__restrict__ "
        parameters = [
            f"{self.pointer_type(pointer)}{restrict}memory{number}"
            for number, pointer in enumerate(self.pointers)
        ]
        if self._table_bytes:
            header = f"struct Tables {{ uint4 words[{self._table_bytes // 16}]; }};\n{header}"
            parameters.append("const __grid_constant__ Tables tables")
        source = self.source(header, parameters)
        return "".join(f"__device__ {one}" for one in _called(_CUDA_HELPERS, source)) + source

    def await_inputs(self) -> None:
        if self._overlaps:
            self.lines.append('asm volatile("griddepcontrol.wait;" ::: "memory");')
            self.lines.append('asm volatile("griddepcontrol.launch_dependents;");')

    def multiply_fragments(self, operand: Type, *fragments: Sequence[str]) -> None:
        (sums, left, right), (depth, name) = fragments, _PRODUCT_SHAPES[operand]
        instruction = f"mma.sync.aligned.m16n8{depth}.row.col.f32.{name}.{name}.f32"
        registers = "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"
        outputs = ", ".join(f'"+f"({one})' for one in sums)
        inputs = ", ".join(f'"r"({one})' for one in (*left, *right))
        self.lines.append(f'asm volatile("{instruction} {registers};" : {outputs} : {inputs});')

    def memory(self, number: int) -> str:
        return "(const char *)&tables" if self._carried[number] else super().memory(number)

    def call(self, function: str, type: Type, operands: Sequence[str]) -> str:
        if function == "from_neighbour":
            return f"__shfl_xor_sync(0xFFFFFFFFu, {', '.join(operands)})"
        spelling = super().call("__dp4a" if function == "dot" else function, type, operands)
        return spelling.replace("(", "f(", 1) if type == F32 else spelling

    def reinterpret(self, name: str, source: Type, target: Type) -> str:
        if source.kind == "float":
            bits = f"__float_as_uint({name})" if source == F32 else f"__double_as_longlong({name})"
            return f"(({self.type_name(target)}){bits})"
        if target.kind == "float":
            return f"__uint_as_float({name})" if target == F32 else f"__longlong_as_double({name})"
        return self.convert(name, source, target)
