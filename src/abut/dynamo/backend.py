"""Runs a captured graph as a model, or leaves it to PyTorch with a warning."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from abut.compute.halves import precision_named
from abut.dynamo.exporting import Capture
from abut.dynamo.vetting import Declined
from abut.dynamo.weights import Watch
from abut.frontends.onnx.reading import Content
from abut.interop.storage import borrowed
from abut.interop.store import Store
from abut.ir.errors import ArgumentError, DeviceError, ModelError, ShapeError, UnsupportedError
from abut.ir.forks import Locked
from abut.model.model import FallbackWarning, Model

_MOST_MODELS = 8  # of one graph, which modules that are alike share


def compile_graph(
    graph: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The one option is "precision", as `load` takes it."""
    if unknown := [name for name in options or () if name != "precision"]:
        raise ArgumentError(f"options has {unknown}; expected only 'precision'")
    if (precision := (options or {}).get("precision")) is not None:
        precision_named(precision)  # a wrong name is reported now, not at the first run
    try:
        return _Compiled(Capture(graph, example_inputs), precision)
    except Declined as reason:
        _warn(str(reason))
        return graph.forward  # type: ignore[no-any-return]


@functools.cache
def _warn(reason: str) -> None:
    warnings.warn(f"PyTorch runs a graph itself, since {reason}", FallbackWarning, stacklevel=1)


class _Loaded(NamedTuple):
    model: Model
    watch: Watch


class _Compiled(Locked):
    """The graph is exported once, with its weights as inputs. Each set of weights is one model."""

    def __init__(self, capture: Capture, precision: str | None) -> None:
        super().__init__()
        self._precision = precision
        self._capture, self._is_declined = capture, False
        self._models: dict[Any, _Loaded] = {}

    def __call__(self, *arguments: Any) -> Any:
        if not self._is_declined:
            try:
                return self._run(arguments)
            except ShapeError:  # PyTorch has its own words for bad inputs, or else can take them
                results = self._capture.graph(*arguments)
                _warn("abut cannot take some shapes of its inputs")
                return results
            except (Declined, DeviceError, ModelError, UnsupportedError) as reason:
                self._is_declined = True
                _warn(str(reason))
        return self._capture.graph(*arguments)

    def _run(self, arguments: Sequence[Any]) -> list[Any]:
        capture = self._capture
        weights = [arguments[number] for number in capture.weights]
        key = (*map(torch.Tensor.data_ptr, weights), *capture.specialized_numbers(arguments))
        with self._lock:
            if (loaded := self._models.get(key)) is None or loaded.watch.sees_change():
                self._models.pop(key, None)
                if len(self._models) >= _MOST_MODELS:
                    del self._models[next(iter(self._models))]
                loaded = self._models[key] = self._load(arguments, weights)
        model = loaded.model
        feed = {port.name: arguments[capture.numbers[port.name]] for port in model.inputs}
        results = model.run(feed)
        return [results[name] for name in capture.output_names]

    def _load(self, arguments: Sequence[Any], weights: list[Any]) -> _Loaded:
        capture, watch = self._capture, Watch(weights)
        proto, constants = capture.exported(arguments)
        with Store() as store:
            arrays = (store.keep(borrowed(weight.detach().cpu()).copy()) for weight in weights)
            own = dict(zip(map(capture.name_of, capture.weights), arrays, strict=True))
        threads = torch.get_num_threads()
        return _Loaded(
            Model(
                Content(proto, constants | own),
                capture.device,
                threads,
                False,
                True,
                self._precision,
            ),
            watch,
        )
