"""A graph that PyTorch has captured, as ONNX, by PyTorch's own exporter."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from abut.dynamo.vetting import Declined, vet
from abut.frontends.onnx.reading import Content, read_model
from abut.ir.dtypes import tensor_types

_OPSET = 21


class Capture:
    """Its arguments are weights, other tensors, sizes of those, and other numbers."""

    def __init__(self, graph: Any, examples: Sequence[Any]) -> None:
        self.graph, nodes = graph, list(graph.graph.nodes)
        places = [node for node in nodes if node.op == "placeholder"]
        self._fakes = [node.meta.get("example_value") for node in places]
        self._scalars = [n for n, node in enumerate(places) if _is_number(node, examples[n])]
        tensors = [
            n
            for n, x in enumerate(examples)
            if isinstance(x, torch.Tensor) and n not in self._scalars
        ]
        self.weights = [n for n in tensors if _is_weight(examples[n], self._fakes[n])]
        self._inputs = [n for n in tensors if n not in self.weights]
        self.numbers = {self.name_of(n): n for n in self._inputs}
        sizes = {
            str(size): (n, axis)
            for n in reversed(self._inputs)
            for axis, size in enumerate(self._fakes[n].shape)
            if isinstance(size, torch.SymInt)
        }
        others = [n for n in range(len(places)) if n not in tensors and n not in self._scalars]
        self._sizes = {
            n: sizes[str(self._fakes[n])] for n in others if str(self._fakes[n]) in sizes
        }
        self._numbers = [n for n in others if n not in self._sizes and places[n].users]
        results = [getattr(x, "meta", {}).get("example_value") for x in nodes[-1].args[0]]
        self.output_names = [f"result {n}" for n in range(len(results))]
        self.device = _checked_device([self._fakes[n] for n in tensors], results, nodes)
        if not self._inputs:
            raise Declined("it has no input but weights")
        self._exports: dict[Any, Content] = {}

    @staticmethod
    def name_of(number: int) -> str:
        return f"argument {number}"

    def specialized_numbers(self, arguments: Sequence[Any]) -> list[Any]:
        """The numbers that an export holds as constants. Other values need another export."""
        scalars = (arguments[n].item() for n in self._scalars)
        return [*scalars, *(arguments[n] for n in self._numbers)]

    def exported(self, arguments: Sequence[Any]) -> Content:
        if (key := tuple(self.specialized_numbers(arguments))) not in self._exports:
            if len(self._exports) >= torch._dynamo.config.recompile_limit:
                raise Declined("a number among its arguments keeps changing")
            self._exports[key] = read_model(self._export(arguments))
        return self._exports[key]

    def _export(self, arguments: Sequence[Any]) -> Any:
        numbers = [*self._inputs, *self.weights]
        settled = [_Number(x.item()) if n in self._scalars else x for n, x in enumerate(arguments)]
        graph, sizes = self.graph, self._sizes

        class Wrapper(torch.nn.Module):  # type: ignore[misc]
            def forward(self, *tensors: Any) -> Any:
                given: dict[int, Any] = dict(enumerate(settled))
                given |= zip(numbers, tensors, strict=True)
                given |= {n: given[owner].shape[axis] for n, (owner, axis) in sizes.items()}
                return tuple(graph.forward(*given.values()))

        free = [
            {
                axis: torch.export.Dim.AUTO
                for axis, x in enumerate(self._fakes[n].shape)
                if isinstance(x, torch.SymInt)
            }
            for n in numbers
        ]
        try:
            with _quiet(), torch.inference_mode(False), torch.no_grad():
                # Stand-ins, since tensors that share memory would become one input.
                examples = tuple(torch.empty_like(arguments[n]) for n in numbers)
                program = torch.export.export(Wrapper(), examples, dynamic_shapes=(tuple(free),))
                vet(program := program.run_decompositions({}))
                names = {
                    "input_names": [*map(self.name_of, numbers)],
                    "output_names": self.output_names,
                }
                options = {
                    "dynamo": True,
                    "optimize": False,
                    "verbose": False,
                    "opset_version": _OPSET,
                }
                return torch.onnx.export(program, **names, **options).model_proto
        except Declined:
            raise
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise Declined(f"PyTorch cannot export it ({cause})") from error


class _Number:
    """Stands for a Python number that PyTorch has put in a tensor."""

    def __init__(self, number: float) -> None:
        self._number = number

    def item(self) -> float:
        return self._number


def _is_number(node: Any, example: Any) -> bool:
    is_scalar = isinstance(example, torch.Tensor) and example.is_cpu and not example.ndim
    return is_scalar and all(user.target == "item" for user in node.users)


def _is_weight(tensor: Any, fake: Any) -> bool:
    is_static = isinstance(tensor, torch.nn.Parameter) or hasattr(
        tensor, "_dynamo_static_input_type"
    )
    return is_static and all(isinstance(size, int) for size in fake.shape)


def _checked_device(tensors: list[Any], results: list[Any], nodes: list[Any]) -> str:
    if not all(isinstance(x, torch.Tensor) for x in results):
        raise Declined("it gives something other than tensors")
    if any(x.requires_grad for x in results) and torch.is_grad_enabled():
        raise Declined("it needs gradients; use torch.no_grad() for inference")
    if any(getattr(node.target, "__name__", "").startswith(("_set_", "_enter_")) for node in nodes):
        raise Declined("it changes PyTorch's mode")
    (device, *others) = {x.device for x in (*tensors, *results)}
    if others or device.type not in ("cpu", "cuda") or torch.is_autocast_enabled(device.type):
        raise Declined("it is under autocast, or not on the CPU or one CUDA device")
    if not all(
        x.layout is torch.strided and x.dtype in tensor_types() for x in (*tensors, *results)
    ):
        raise Declined("it has a sparse tensor, or one of a type that NumPy lacks")
    if any(x.is_complex() for x in (*tensors, *results)):  # the exporter makes pairs of them
        raise Declined("it takes or gives complex numbers")
    # abut's results share memory with nothing.
    given, made = ([x.untyped_storage()._cdata for x in part] for part in (tensors, results))
    if len({*made} - {*given}) < len(made):
        raise Declined("a result is a view of an input or of another result")
    return str(device)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's advice is for those who call it themselves."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
