"""Renders the kernel language as OpenCL C or CUDA C, which differ in a few spellings."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from abut.backends.gpu.render import ENTRY, Address, Renderer
from abut.lang import BOOL, F32, U32, Function, Instruction, Type

_MEMORY_TYPES = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}
_FUNCTIONS = {"abs": "fabs", "round": "rint", "dot": "dot_bytes"}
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


class _C(Renderer):
    LONG: str
    GLOBAL: str  # the qualifiers of a pointer to each kind of memory
    SHARED: str
    VECTOR: str  # makes a vector of `type` from `words`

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
        return _OPENCL_DOT * ("dot_bytes(" in source) + source

    def reinterpret(self, name: str, source: Type, target: Type) -> str:
        return f"as_{self.type_name(target).replace('unsigned ', 'u')}({name})"


class CudaC(_C):
    """The kernel takes the arguments, an address for each pointer, and `table_bytes` of tables.

    The pointers that are `carried` lie in those tables instead.
    """

    GROUP, THREAD = "blockIdx.x", "threadIdx.x"
    ZERO, DIVIDES_EXACTLY = "blockIdx.z", True
    BARRIER = "__syncthreads();"
    LONG, GLOBAL, SHARED, VECTOR = "long long", "", "", "make_{type}({words})"

    def __init__(
        self, function: Function, aligned: Sequence[bool], carried: Sequence[bool], table_bytes: int
    ) -> None:
        super().__init__(function, aligned)
        self._carried, self._table_bytes = carried, table_bytes

    def render(self) -> str:
        header = f'extern "C" __global__ void __launch_bounds__({self.group_size})'
        parameters = [
            f"{self.pointer_type(pointer)}__restrict__ memory{number}"
            for number, pointer in enumerate(self.pointers)
        ]
        if self._table_bytes:
            header = f"struct Tables {{ uint4 words[{self._table_bytes // 16}]; }};\n{header}"
            parameters.append("const __grid_constant__ Tables tables")
        return self.source(header, parameters)

    def memory(self, number: int) -> str:
        return "(const char *)&tables" if self._carried[number] else super().memory(number)

    def call(self, function: str, type: Type, operands: Sequence[str]) -> str:
        spelling = super().call("__dp4a" if function == "dot" else function, type, operands)
        return spelling.replace("(", "f(", 1) if type == F32 else spelling

    def reinterpret(self, name: str, source: Type, target: Type) -> str:
        if source.kind == "float":
            bits = f"__float_as_uint({name})" if source == F32 else f"__double_as_longlong({name})"
            return f"(({self.type_name(target)}){bits})"
        if target.kind == "float":
            return f"__uint_as_float({name})" if target == F32 else f"__longlong_as_double({name})"
        return self.convert(name, source, target)
