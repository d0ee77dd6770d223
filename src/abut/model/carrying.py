"""Which outputs of a model feed which inputs of its next run, and how each of those starts."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from abut.ir.errors import ArgumentError, DTypeError
from abut.ir.network import Node, Port, Value
from abut.ir.spec import Array
from abut.model.signature import Signature
from abut.operators.limits import check_shape

# From an output's name to an input's, as optimum, Silero and PyTorch's recurrent layers have them.
_USUAL_NAMES = [
    (re.compile(r"present(.*)"), ("past_key_values{}", "past{}")),
    (re.compile(r"(state)N"), ("{}",)),
    (re.compile(r"([hc])n"), ("{}", "{}0")),
]
_PASTS = {1: 4, 2: 5}  # for an output of Attention, the input that it extends


class StateInput(NamedTuple):
    """An input that a stream supplies."""

    port: Port
    output: str | None  # that feeds it; without one, it keeps its initial value
    growth_axis: int | None  # the axis along which each run appends to it, if there is one

    @property
    def batch_axis(self) -> int | None:
        sizes = enumerate(self.port.shape or ())
        return next((n for n, x in sizes if type(x) is not int and n != self.growth_axis), None)


def state_inputs(
    signature: Signature, carry: Any, initial: Collection[str]
) -> dict[str, StateInput]:
    """The inputs that a stream supplies, by name."""
    ports, outputs = {port.name: port for port in signature.inputs}, signature.outputs
    carry = _usual_pairs(ports, outputs) if carry is None else carry
    if not isinstance(carry, Mapping):
        raise DTypeError(f"carry is {carry!r}; expected a dictionary from outputs to inputs")
    for what, names, known in (
        ("carry has the output", carry, outputs),
        ("carry has the input", carry.values(), ports),
        ("initial has", initial, ports),
    ):
        if odd := [name for name in names if not isinstance(name, str) or name not in known]:
            raise ArgumentError(f"{what} {odd[0]!r}; expected one of {list(known)}")
    makers = {x: node for node in signature.runner.network.all_nodes() for x in node.outputs}
    found = {name: StateInput(ports[name], None, None) for name in initial}
    for output, name in carry.items():
        port, value = ports[name], outputs[output]
        if name in found and found[name].output is not None:
            raise ArgumentError(f"carry feeds {name!r} twice; expected one output for each input")
        if value.dtype != port.dtype:
            raise DTypeError(
                f"output {output!r} has dtype {value.dtype}; expected {port.dtype}, as {name!r} has"
            )
        axis = _growth_axis(makers, signature.inputs[port], value)
        found[name] = StateInput(port, output, axis)
    if odd := [name for name in found if not signature.inputs[ports[name]].is_numeric]:
        raise DTypeError(f"input {odd[0]!r} is a {ports[odd[0]].kind}; a stream carries numbers")
    return found


def _usual_pairs(inputs: Collection[str], outputs: Collection[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for output in outputs:
        for pattern, templates in _USUAL_NAMES:
            if match := pattern.fullmatch(output):
                for name in (template.format(match[1]) for template in templates):
                    if name in inputs:
                        pairs.setdefault(output, name)
    if not pairs:
        raise ArgumentError(
            f"no output of {list(outputs)} has the usual name for an input of {list(inputs)}; "
            "say which feeds which with carry={output: input}"
        )
    return pairs


def _growth_axis(makers: Mapping[Value | None, Node], past: Value, present: Value) -> int | None:
    """The axis along which the graph makes `present` by appending to `past`, if it does."""
    if (node := makers.get(present)) is None:
        return None
    position = node.outputs.index(present)
    if node.op == "Concat" and node.data is past and past.rank:
        return int(node.attributes["axis"]) % past.rank
    if node.op == "Attention" and position in _PASTS and node.input(_PASTS[position]) is past:
        return 2
    if node.op != "If" or past not in node.inputs[1:]:
        return None
    # A merged decoder has one branch that starts a cache, and one that extends it.
    own = node.inputs.index(past, 1) - 1
    axes = (_growth_axis(makers, body.inputs[own], body.outputs[position]) for body in node.bodies)
    return next((axis for axis in axes if axis is not None), None)


def first_value(entry: StateInput, shapes: Mapping[Port, tuple[int, ...]]) -> Array:
    """A cache is empty, and other state is zeros. `shapes` are those of the first run's inputs."""
    port = entry.port
    named = {
        size: extent
        for given, shape in shapes.items()
        for size, extent in zip(given.shape or (), shape, strict=False)
        if isinstance(size, str)
    }
    leading = next((shape[0] for shape in shapes.values() if shape), 1)

    def extent(axis: int, size: int | str | None) -> int:
        if isinstance(size, int):
            return size
        if axis == entry.batch_axis:
            return named.get(size or "", leading)
        # Exporters call a cache "past", even one for which no axis of growth was found.
        if axis == entry.growth_axis or port.name.startswith("past"):
            return 0
        if size not in named:
            raise _needs_initial(port)
        return named[size]

    if port.shape is None or port.dtype is None:
        raise _needs_initial(port)
    shape = tuple(extent(*pair) for pair in enumerate(port.shape))
    check_shape(shape, port.dtype.itemsize)
    return np.zeros(shape, port.dtype)


def _needs_initial(port: Port) -> ArgumentError:
    return ArgumentError(
        f"input {port.name!r} has shape {port.shape}, which the other inputs do not settle; "
        "give its first value in initial="
    )
