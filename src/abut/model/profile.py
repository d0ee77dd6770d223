"""The time of each step of a run, beside what the device could do at best."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from abut.compute.peaks import Peaks
from abut.ir.network import Node
from abut.model.plan import OUTPUT_COPY_NAME
from abut.model.runner import Log


@dataclass(frozen=True)
class StepProfile:
    name: str
    kernel: str
    seconds: float
    flops: int  # as direct convolution would count them, so Winograd can pass the roofline
    bytes: int
    roofline_share: float

    @property
    def gflops(self) -> float:
        return self.flops / self.seconds / 1e9

    @property
    def gigabytes_per_second(self) -> float:
        return self.bytes / self.seconds / 1e9


@dataclass(frozen=True)
class Profile:
    steps: list[StepProfile]
    peak_flops: float
    peak_bytes_per_second: float

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def to_dict(self) -> dict[str, Any]:
        rates = [
            {"gflops": s.gflops, "gigabytes_per_second": s.gigabytes_per_second} for s in self.steps
        ]
        steps = [asdict(step) | more for step, more in zip(self.steps, rates, strict=True)]
        return asdict(self) | {"seconds": self.seconds, "steps": steps}

    def __str__(self) -> str:
        rows = (
            f"{s.seconds * 1e6:9.1f} {s.gflops:8.0f} {s.gigabytes_per_second:6.0f} "
            f"{s.roofline_share:8.0%}  {s.kernel:<13} {s.name!r}"
            for s in self.steps
        )
        header = f"{'us':>9} {'GFLOP/s':>8} {'GB/s':>6} {'roofline':>8}  {'kernel':<13} node"
        peaks = f"{self.peak_flops / 1e9:.0f} GFLOP/s, {self.peak_bytes_per_second / 1e9:.0f} GB/s"
        return "\n".join(
            [header, *rows, f"{self.seconds * 1e6:9.1f} in all; the roofline is {peaks}"]
        )


def profile(logs: Sequence[Log], peaks: Peaks) -> Profile:
    """Takes the median of each step over several runs on the same inputs, over all its rounds."""
    totals: dict[tuple[object, int, str, str], list[Any]] = {}
    for entries in zip(*logs, strict=False):  # random numbers may decide how often a loop runs
        stage = entries[0][0]
        if isinstance(stage, Node):
            described = [(stage.name, stage.engine.value, 0, 0)]
        else:
            described = [
                (s.label or OUTPUT_COPY_NAME, s.kernel.name, s.flops, s.traffic)
                for s in stage.steps
            ]
        rows = zip(described, *(timings for _, timings in entries), strict=False)
        for number, ((name, kernel, flops, nbytes), *timings) in enumerate(rows):
            total = totals.setdefault((stage, number, name, kernel), [0.0, 0, 0])
            total[0] += statistics.median(timing.seconds for timing in timings)
            total[1] += flops * timings[0].runs
            total[2] += nbytes * timings[0].runs
    steps = []
    for (_, _, name, kernel), (seconds, flops, nbytes) in totals.items():
        seconds, best = (
            max(seconds, 1e-9),
            max(flops / peaks.flops, nbytes / peaks.bytes_per_second),
        )
        steps.append(StepProfile(name, kernel, seconds, flops, nbytes, best / seconds))
    return Profile(steps, *peaks)
