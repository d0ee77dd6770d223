"""The kernel language: typed values, vectors, loops, loads and stores.

A kernel is a Python function that runs once, while a `Builder` records what it does. Python's own
`for` and `if` therefore act at compile time; `k.range` and `k.when` act at run time.
"""

from abut.lang.builder import Builder, Function, KernelView, Parameter, kernel, trace
from abut.lang.cpu import Cpu
from abut.lang.fragments import FRAGMENT_ROWS, FRAGMENT_WORDS, Fragment, from_neighbour
from abut.lang.packed import dot, saturate, translate
from abut.lang.types import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    INDEX,
    U8,
    U16,
    U32,
    U64,
    Type,
    dtype_of,
    type_of,
)
from abut.lang.values import (
    Expr,
    Instruction,
    Operand,
    Pointer,
    Variable,
    fma,
    joined,
    library,
    maximum,
    minimum,
    rounded,
    select,
)

__all__ = [
    "BF16",
    "BOOL",
    "F16",
    "F32",
    "F64",
    "FRAGMENT_ROWS",
    "FRAGMENT_WORDS",
    "I8",
    "I16",
    "I32",
    "I64",
    "INDEX",
    "U8",
    "U16",
    "U32",
    "U64",
    "Builder",
    "Cpu",
    "Expr",
    "Fragment",
    "Function",
    "Instruction",
    "KernelView",
    "Operand",
    "Parameter",
    "Pointer",
    "Type",
    "Variable",
    "dot",
    "dtype_of",
    "fma",
    "from_neighbour",
    "joined",
    "kernel",
    "library",
    "maximum",
    "minimum",
    "rounded",
    "saturate",
    "select",
    "trace",
    "translate",
    "type_of",
]
