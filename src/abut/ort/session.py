"""A model as ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

import json
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from abut.backends.cpu.machine import MOST_THREADS, allowed_cores
from abut.frontends.onnx.reading import read_model
from abut.ir.errors import Error
from abut.ir.stopping import watcher
from abut.model.collector import paused_collector
from abut.model.model import Model
from abut.ort.binding import IOBinding
from abut.ort.descriptions import ModelMetadata, NodeArg, fix_sizes, inferred_outputs
from abut.ort.errors import translated
from abut.ort.options import RunOptions, SessionOptions
from abut.ort.providers import NAMES, Provider, choose_devices
from abut.ort.values import OrtValue, location, moved

_Result = TypeVar("_Result")
_MOST_EVENTS = 1_000_000


class InferenceSession:
    """Any number of threads may run a session at once, and it can be pickled.

    `model` is the `abut.Model`, unless a subclass uses that name. Other names here are private.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: str | Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **tuning: Any,
    ) -> None:
        self.__options = options = sess_options or SessionOptions()
        if options.optimized_model_filepath:
            warnings.warn("abut does not write ONNX Runtime's optimised model", stacklevel=2)
        self.__events: list[dict[str, Any]] | None = [] if options.enable_profiling else None
        self.__outputs: list[NodeArg] | None = None
        # Clients read these two.
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        self._sess_options = options
        try:
            with paused_collector():
                content = read_model(path_or_bytes)
            fix_sizes(content.model, options.sizes)
            self.__load(content, providers, provider_options)
        except Error as error:
            raise translated(error) from error.__cause__

    def __load(self, content: Any, providers: Any, provider_options: Any) -> None:
        devices = choose_devices(providers, provider_options)
        # More threads than cores would only wait for each other.
        threads = min(max(self.__options.intra_op_num_threads, 0), allowed_cores(), MOST_THREADS)
        self.__model = Model(content, [one.name for one in devices], threads or None, True, True)
        self.__devices, self.__names = devices, [port.name for port in self.__model.outputs]

    def __getattr__(self, name: str) -> Any:
        if name != "model":
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self.__model

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Computes the outputs that are named, or else all of them."""
        names, inputs = list(() if output_names is None else output_names), dict(input_feed)
        is_plain = set(map(type, inputs.values())) <= {np.ndarray}
        inputs = inputs if is_plain else self.__converted(inputs)
        results = self.__watched(run_options, self.__model.run, inputs, outputs=names or None)
        found = [results[name] for name in names or self.__names]
        return found if is_plain else [moved(result, "cpu") for result in found]

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback` with the results, `user_data`, and any error's text."""
        arguments = (list(output_names or ()), dict(input_feed), run_options)

        def work() -> None:
            try:
                results, text = InferenceSession.run(self, *arguments), ""
            except Exception as error:
                results, text = [], str(error) or repr(error)
            callback(results, user_data, text)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        self.__watched(run_options, iobinding.run, self.__model)

    def __watched(
        self,
        options: RunOptions | None,
        work: Callable[..., _Result],
        argument: Any,
        **keywords: Any,
    ) -> _Result:
        def watch() -> None:
            if options is not None and options.terminate:
                raise Error("the run was ended, as its options have terminate set")

        token, start = options and watcher.set(watch), time.perf_counter_ns()
        try:
            watch()
            return work(argument, **keywords)
        except Error as error:
            raise translated(error) from error.__cause__
        finally:
            if token:
                watcher.reset(token)
            if (events := self.__events) is not None and len(events) < _MOST_EVENTS:
                events.append(_event(start))

    def __converted(self, inputs: dict[str, Any]) -> dict[str, Any]:
        model = self.__model
        for port in (*model.inputs, *model.defaults):
            if isinstance(given := inputs.get(port.name), OrtValue):
                is_there = location(given.array) == model.device
                inputs[port.name] = given.array if is_there else given.numpy()
            elif port.dtype is not None and isinstance(given, list):
                inputs[port.name] = np.array(given, port.dtype)
        return inputs

    def get_inputs(self) -> list[NodeArg]:
        return list(map(NodeArg.of, self.__model.inputs))

    def get_outputs(self) -> list[NodeArg]:
        if self.__outputs is None:
            self.__outputs = inferred_outputs(self.__model.content, self.__model.outputs)
        return [NodeArg(x.name, x.type, list(x.shape)) for x in self.__outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(NodeArg.of, self.__model.defaults))

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata.of(self.__model.content.model)

    def get_providers(self) -> list[str]:
        """The providers in use, each under the name of the device that serves it."""
        return [NAMES[device.kind] for device in self.__devices]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        numbers = ((NAMES[x.kind], x.name.partition(":")[2]) for x in self.__devices)
        return {name: {"device_id": number} if number else {} for name, number in numbers}

    def set_providers(
        self,
        providers: str | Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        try:
            self.__load(self.__model.content, providers, provider_options)
        except Error as error:
            raise translated(error) from error.__cause__

    def get_session_options(self) -> SessionOptions:
        return self.__options

    def disable_fallback(self) -> None:
        """A run that fails is never tried again on another provider."""

    def enable_fallback(self) -> None:
        """See `disable_fallback`."""

    def end_profiling(self) -> str:
        """The name of a file in Chrome's trace format, with an event for each run; or else ""."""
        events, self.__events = self.__events, None
        if events is None:
            return ""
        moment = time.strftime("%Y-%m-%d_%H-%M-%S")
        path = Path(f"{self.__options.profile_file_prefix}_{moment}.json")
        path.write_text(json.dumps(events))
        return str(path)


def _event(start: int) -> dict[str, Any]:
    times = {"ts": start // 1000, "dur": (time.perf_counter_ns() - start) // 1000}
    place = {"pid": os.getpid(), "tid": threading.get_native_id()}
    return {"cat": "Session", "name": "model_run", "ph": "X", "args": {}, **times, **place}
