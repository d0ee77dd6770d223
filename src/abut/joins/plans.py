"""Joins that are checked once, from descriptions alone, and then run many times."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from abut.interop import result_pool
from abut.interop.headers import Headers
from abut.interop.host import is_torch_compiling
from abut.ir import joining
from abut.ir.errors import ArgumentError, DTypeError, ShapeError
from abut.ir.spec import Spec
from abut.joins import fallback, fast, functions
from abut.joins.dispatch import MOST_TINY_INPUTS, join_request, join_without_options
from abut.joins.inputs import as_inputs, chosen_axis, flattened
from abut.joins.quantized import with_quant
from abut.joins.request import Expected, Request, regions, resolve


class Plan:
    """A join of inputs with fixed shapes and types. `output` describes its result."""

    def __init__(
        self, request: Request, inputs: Sequence[Spec], out: Spec | None, flattens: bool = False
    ) -> None:
        self.inputs, self._flattens = tuple(inputs), flattens
        shapes = [(math.prod(one.shape),) if flattens else one.shape for one in inputs]
        table = joining.shape_table(shapes)
        headers = Headers.of(table, np.zeros_like(table), [one.dtype for one in inputs])
        quants = tuple(one.quant for one in inputs) if any(one.quant for one in inputs) else ()
        if out is not None and out.quant is not None:
            request = request.into(out.quant)
        self._join = resolve(request._replace(quants=quants), headers, out)
        self.output = output = self._join.output
        is_copy = request.is_copy and headers.dtypes == [output.dtype] and not request.device
        self._stacks, self._signature, self._tiny_inputs = request.stacks, None, []
        if is_copy and request.order is None and not (quants or flattens):
            self._signature = fast.DenseSignature.of(self.inputs, output, request.axis)
            if len(inputs) <= MOST_TINY_INPUTS:
                self._tiny_inputs = [(one.shape, one.dtype) for one in inputs]
        # The type is settled now, so tensors get it too, although PyTorch may promote otherwise.
        self._request = request._replace(
            dtype=output.dtype, quant=output.quant, expected=Expected(headers, quants, output)
        )

    def __call__(self, arrays: Sequence[Any], out: Any = None) -> Any:
        """Joins inputs that match the plan's, with any strides."""
        axis, stacks = self._request.axis, self._stacks
        inputs = as_inputs(arrays)
        if self._signature and not is_torch_compiling():
            result = fast.try_join(inputs, axis, stacks, out, None, self._signature)
            if result is not None:
                return result
        if self._tiny_inputs and out is None:
            found = [(one.shape, one.dtype) if type(one) is np.ndarray else None for one in inputs]
            if found == self._tiny_inputs:
                return join_without_options(inputs, axis, stacks, None)
        if self._flattens:
            for index, (one, spec) in enumerate(zip(inputs, self.inputs, strict=False)):
                if np.shape(one) != spec.shape:
                    shape = tuple(np.shape(one))
                    raise ShapeError(f"input {index} has shape {shape}; expected {spec.shape}")
            inputs = flattened(inputs)
        return join_request(self._request, inputs, out)

    def allocate(self) -> tuple[Any, list[Any]]:
        """A C-ordered result with its border filled, and the view of it that each input takes."""
        output = self.output
        for index, spec in enumerate(self.inputs):
            if (spec.dtype, spec.quant) != (output.dtype, output.quant):
                raise DTypeError(
                    f"input {index} is {spec} and the output {output}; "
                    "expected the same type and quant, since nothing would convert a part"
                )
        whole = result_pool.empty(output.shape, output.dtype)
        fallback.fill_gaps(self._join, whole)
        places = zip(regions(self._join, self._request), self.inputs, strict=True)
        parts = [whole[index].reshape(spec.shape) for index, spec in places]
        return with_quant(whole, output.quant), [with_quant(part, output.quant) for part in parts]


def plan(
    function: Callable[..., Any],
    inputs: Sequence[Spec],
    where: Any = 0,
    /,
    *,
    out: Spec | None = None,
    **options: Any,
) -> Plan:
    """Checks `concatenate`, `stack` or `assemble` for described inputs, with its own keywords.

    Its second argument, the axis or the origins, may be given by position too.
    """
    inputs = list(inputs)
    named = {f"input {index}": one for index, one in enumerate(inputs)}
    for name, spec in (named if out is None else {**named, "out": out}).items():
        if not isinstance(spec, Spec):
            raise DTypeError(f"{name} is a {type(spec).__name__}; expected an abut.Spec")
    if function not in (functions.concatenate, functions.stack, functions.assemble):
        raise ArgumentError(f"function is {function!r}; expected concatenate, stack or assemble")
    if unknown := sorted(options.keys() - _keywords(function)):
        raise ArgumentError(f"{function.__name__} has no keyword {unknown[0]!r}")
    if function is functions.assemble:
        if out is not None and options.get("shape") is None:
            options["shape"] = out.shape
        origins = options.pop("origins", where)
        return Plan(functions.assembly_request(origins, **options), inputs, out)
    axis = chosen_axis(options.pop("axis", where), options.pop("dim", None))
    flattens = axis is None and function is functions.concatenate
    request = functions.axis_request(function.__name__, 0 if flattens else axis, **options)
    return Plan(request, inputs, out, flattens)


@functools.cache
def _keywords(function: Callable[..., Any]) -> set[str]:
    own = set(inspect.signature(function).parameters) - {"arrays", "options"}
    return own if function is functions.assemble else own | functions.Options.__optional_keys__
