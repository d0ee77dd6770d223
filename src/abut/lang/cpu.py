"""The part of the language that only a CPU has: raw addresses, calls, atomics and cache hints."""

from __future__ import annotations

from dataclasses import dataclass

from abut.lang.builder import Builder
from abut.lang.types import BOOL, INDEX, Type
from abut.lang.values import Expr, Instruction, Pointer


@dataclass(frozen=True)
class Cpu:
    k: Builder

    def arguments(self, count: int) -> list[Expr]:
        """Makes the function a routine: a C function of `count` words that returns one word."""
        return [self.k.record(Expr, "argument", INDEX, detail=i) for i in range(count)]

    def finish(self, result: Expr | int = 0) -> None:
        """Returns from a routine."""
        self.k.record(Instruction, "return", INDEX, self.k.convert(result, INDEX))

    def call(self, function: Expr | str, *words: Expr | int, result: Type = INDEX) -> Expr:
        """Calls a C function by its address, or one of Python's C API by its name."""
        operands = [self.k.convert(word, INDEX) for word in words]
        if isinstance(function, str):
            return self.k.record(Expr, "call", result, *operands, detail=function)
        return self.k.record(Expr, "call", result, function, *operands)

    def pointer(self, address: Expr, type: Type = INDEX) -> Pointer:
        return self.k.record(Pointer, "pointer", type, address)

    def address(self, pointer: Pointer) -> Expr:
        return self.k.record(Expr, "address", INDEX, pointer)

    def scratch(self, type: Type) -> Pointer:
        """The `Step.scratch` bytes of this thread, aligned to a cache line."""
        return self.k.record(Pointer, "scratch", type)

    def bases(self) -> Pointer:
        """The run's table of base addresses, from which each kernel finds its pointers."""
        return self.k.record(Pointer, "bases", INDEX)

    def memo(self) -> Pointer:
        """One word that is -1 when a thread starts on a step, and then lasts from task to task."""
        return self.k.record(Pointer, "memo", INDEX)

    def prefetch(self, pointer: Pointer, level: int = 1) -> None:
        """Asks for a line to be brought into cache `level`. Any address is safe."""
        self.k.record(Instruction, "prefetch", BOOL, pointer, detail=level)

    def stream(self, pointer: Pointer, value: Expr) -> None:
        """Stores a vector past the caches, at an address aligned to its size. Needs a `fence`."""
        self.k.record(Instruction, "stream", value.type, pointer, value)

    def lookup(self, vector: Expr, lanes: Expr) -> Expr:
        """A shuffle whose `lanes` are known only at run time. All must be within the vector."""
        return self.k.record(Expr, "lookup", vector.type, vector, lanes)

    def count_ones(self, bits: Expr) -> Expr:
        return self.k.record(Expr, "count_ones", bits.type, bits)

    def trailing_zeros(self, bits: Expr) -> Expr:
        """The position of the lowest bit that is set. There must be one."""
        return self.k.record(Expr, "trailing_zeros", bits.type, bits)

    def fence(self) -> None:
        self.k.record(Instruction, "fence", BOOL)

    def pause(self) -> None:
        """Tells the processor that this is a spin loop."""
        self.k.record(Instruction, "pause", BOOL)

    def acquire(self, pointer: Pointer) -> Expr:
        """Loads a word that another thread may `release`."""
        return self.k.record(Expr, "acquire", INDEX, pointer)

    def release(self, pointer: Pointer, value: Expr | int) -> None:
        """Stores a word, after every earlier store."""
        self.k.record(Instruction, "release", INDEX, pointer, self.k.convert(value, INDEX))

    def atomic_add(self, pointer: Pointer, amount: Expr | int) -> None:
        self.k.record(Instruction, "atomic_add", INDEX, pointer, self.k.convert(amount, INDEX))

    def swap_if(self, pointer: Pointer, expected: Expr | int, value: Expr | int) -> Expr:
        """Atomically replaces `expected` with `value`, and tells whether it did."""
        words = (self.k.convert(expected, INDEX), self.k.convert(value, INDEX))
        return self.k.record(Expr, "swap_if", BOOL, pointer, *words)
