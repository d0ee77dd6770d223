"""Runs the models that fetch.py gets, at two input sizes each, beside ONNX Runtime.

pip install scikit-image
python benchmarks/real_models.py FOLDER [NAME ...] [--device NAME] [--threads N] [--turns N]

Every result is checked. With `--turns 0` nothing is timed.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import numpy as np
import onnx
import skimage
from networks import median_times

import abut

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def tokens(*shape, count=20_000):
    return RANDOM.integers(100, count, shape)


def picture(height, width, name="astronaut"):
    image = skimage.transform.resize(getattr(skimage.data, name)(), (height, width))
    return np.atleast_3d(image).transpose(2, 0, 1)[None].astype(np.float32, order="C")


def page(height, width):
    return picture(height, width, "page").repeat(3, 1) * 2 - 1


def silero(batch, rate):
    samples = 576 * rate // 16_000
    voice = np.sin(np.arange(samples) * 0.07, dtype=np.float32) + noise(batch, samples) / 10
    return {"input": voice / 4, "state": noise(2, batch, 128) / 10, "sr": np.array(rate)}


def whisper_decoder(length, past):
    """With a past it is a step of decoding, and without one it is the first."""
    inputs = {"input_ids": tokens(1, length), "encoder_hidden_states": noise(1, 1500, 384)}
    for layer in range(4):
        for part, rows in (("decoder", past), ("encoder", 1500 * bool(past))):
            for side in ("key", "value"):
                inputs[f"past_key_values.{layer}.{part}.{side}"] = noise(1, 6, rows, 64)
    return inputs | {"use_cache_branch": np.array([past > 0])}


def smollm2(length, past):
    names = (f"past_key_values.{n}.{side}" for n in range(30) for side in ("key", "value"))
    return {
        "input_ids": tokens(1, length),
        "attention_mask": np.ones((1, past + length), np.int64),
        "position_ids": np.arange(past, past + length)[None],
        **{name: noise(1, 3, past, 64) for name in names},
    }


def minilm(batch, length):
    mask = (np.arange(length) < length - 3 * np.arange(batch)[:, None]).astype(np.int64)
    return {"input_ids": tokens(batch, length), "attention_mask": mask, "token_type_ids": mask * 0}


def piper(length):
    """With its noise turned off, or no two runs would agree."""
    phonemes = RANDOM.integers(1, 100, (1, length))
    return {"input": phonemes, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}


def kokoro(length):
    phonemes = RANDOM.integers(43, 130, (1, length))
    return {"input_ids": phonemes, "style": noise(1, 256) / 30, "speed": np.float32([1])}


def tagger(*lengths):
    return {"words": tokens(max(lengths), len(lengths)), "lengths": np.array(lengths)}


def pictures(name, make, *sizes):
    return lambda: [{name: make(*size)} for size in sizes]


# The first five have control flow or recurrence.
INPUTS = {
    "silero": lambda: [silero(1, 16_000), silero(4, 8000)],
    "whisper_decoder": lambda: [whisper_decoder(1, 20), whisper_decoder(4, 0)],
    "faster_rcnn": pictures("images", picture, (480, 640), (400, 400)),
    "lstm_recogniser": pictures("image", lambda *size: page(*size)[:, :1], (32, 100), (32, 400)),
    "gru_tagger": lambda: [tagger(30), tagger(60, 51, 40, 33, 30, 22, 17, 9)],
    "mask_rcnn": pictures("images", picture, (480, 640), (400, 400)),
    "whisper_encoder": lambda: [{"input_features": noise(batch, 80, 3000)} for batch in (1, 2)],
    "smollm2": lambda: [smollm2(1, 64), smollm2(32, 0)],
    "minilm": lambda: [minilm(1, 16), minilm(4, 128)],
    "dinov2": pictures("pixel_values", picture, (224, 224), (280, 378)),
    "vit": lambda: [{"pixel_values": picture(224, 224).repeat(batch, 0)} for batch in (1, 2)],
    "piper": lambda: [piper(30), piper(90)],
    "kokoro": lambda: [kokoro(12), kokoro(30)],
    "ocr_detector": pictures("x", page, (320, 640), (736, 960)),
    "ocr_recogniser": pictures("x", page, (48, 320), (48, 800)),
    "densenet121": pictures("image", picture, (224, 224), (288, 352)),
    "resnet50": pictures("image", picture, (224, 224), (288, 352)),
}

# Piper's flow amplifies rounding about a hundred times.
TOLERANCES = {"piper": 1e-3}


def onnx_runtime(path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options)
    return lambda inputs: session.run(None, inputs)


def error_of(results, wanted):
    """The worst relative L2 error of any output."""
    if [x.shape for x in results] != [x.shape for x in wanted]:
        return np.inf
    pairs = zip(results, wanted, strict=True)
    return max(np.linalg.norm(x - y) / (np.linalg.norm(y) or 1) for x, y in pairs)


def kokoro_error(path, inputs, options):
    """Kokoro takes the angles of spectra that are only rounding noise, so that ONNX Runtime differs
    from itself by 40% or more. Each side of those angles is compared alone: the pitch that they
    come from, and the speech that comes from them.
    """
    proto, stem = onnx.load(path), "/decoder/decoder/generator"
    pitch = next(
        node for node in proto.graph.node if node.op_type == "CumSum" and stem in node.name
    )
    spectra = next(node for node in proto.graph.node if f"{stem}/Where_1_output_0" in node.input)
    for name in (pitch.input[0], spectra.output[0]):
        proto.graph.output.append(onnx.helper.make_empty_tensor_value_info(name))
    *wanted, given = onnx_runtime(proto.SerializeToString(), options.threads)(inputs)
    proto.graph.node.remove(spectra)
    proto.graph.input.append(
        onnx.helper.make_tensor_value_info(proto.graph.output.pop().name, 1, None)
    )
    model = abut.load(proto, device=options.device, fallback=False)
    return error_of(list(model(*inputs.values(), given)), wanted)


def measure(name, options):
    path = options.folder / f"{name}.onnx"
    model = abut.load(path, device=options.device, threads=options.threads, fallback=False)
    peer = onnx_runtime(path, options.threads)
    calls = {"abut": lambda inputs: list(model.run(inputs).values()), "ONNX Runtime": peer}
    for inputs in INPUTS[name]():
        start, wanted = time.perf_counter(), peer(inputs)
        seconds = time.perf_counter() - start
        error = error_of(calls["abut"](inputs), wanted)
        if name == "kokoro" and np.isfinite(error):
            error = kokoro_error(path, inputs, options)
        note = f"{error:.0e}" + " WRONG" * (not error < TOLERANCES.get(name, 1e-4))
        # A slow model gets few calls in a turn, so it gets more turns.
        times = median_times(calls, inputs, options.turns * (2 if seconds > 0.1 else 1))
        yield "x".join(map(str, next(iter(inputs.values())).shape)), note, times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where fetch.py put the models")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    options, ratios = parser.parse_args(), []
    print("| model | input | error | abut | ONNX Runtime | speed |\n|---|---|--:|--:|--:|--:|")
    for name in options.names or INPUTS:
        for size, error, times in measure(name, options):
            cells = [f"{milliseconds:.4g}" for milliseconds in times.values()]
            if times:
                ratios.append(times["ONNX Runtime"] / times["abut"])
                cells.append(f"{ratios[-1]:.2f}")
            print(f"| {name} | {size} | {error} |", " | ".join(cells), "|", flush=True)
    if ratios:
        print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
