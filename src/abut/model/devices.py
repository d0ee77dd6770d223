"""What all the networks of a model share on its devices: packed weights and idle arenas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from abut.backends import registry
from abut.backends.cpu.backend import CpuBackend
from abut.backends.interface import Backend
from abut.compute.packing import PackedWeights
from abut.ir.dtypes import DType
from abut.ir.spec import FLOAT32
from abut.model.arenas import Arenas


@dataclass(eq=False)
class ModelDevice:
    backend: Backend
    precision: DType = FLOAT32
    # It is False for the CPU when that only stands in for types that the listed devices lack.
    is_listed: bool = True
    packed: PackedWeights = field(default_factory=PackedWeights)

    def __post_init__(self) -> None:
        self.arenas = Arenas(self.backend)


def open_devices(
    wanted: str | Sequence[str], threads: int | None, precision: DType
) -> list[ModelDevice]:
    """The devices in order of preference. The CPU is always among them."""
    names = [one.name for one in registry.choose(wanted)]
    return [
        ModelDevice(
            CpuBackend(threads) if x == "cpu" else registry.open_gpu(x), precision, x in names
        )
        for x in dict.fromkeys([*names, "cpu"])
    ]
