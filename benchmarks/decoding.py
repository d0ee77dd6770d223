"""Models with caches, token by token, beside ONNX Runtime on the same files.

pip install transformers librosa
python benchmarks/decoding.py FOLDER [NAME ...] [--device NAME] [--threads N] [--speech FILE]

The folder has the models of fetch.py. The loops are those of the examples, and every engine must
give ONNX Runtime's tokens. decoding_peers.py times the engines that need files of their own.
"""

import argparse
import functools
import statistics
import sys
import time
import timeit
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from networks import wait_until_idle
from transformers import AutoProcessor, AutoTokenizer

import abut
import abut.ort

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from generate_text import generate
from transcribe_speech import START, transcribe

TEXTS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", [100, 2000]),
    "gpt2": ("openai-community/gpt2", [100, 900]),
}
# What a token reads: the matrices as abut holds them, and each position of the cache.
BYTES = {"smollm2": (2 * 134.5e6, 46_080), "gpt2": (4 * 123.5e6, 73_728)}
TOKENS, TURNS, BASELINE = 24, 5, "ONNX Runtime"


class FedBack:
    """A session with the methods of a model and a stream. The caller holds the cache."""

    def __init__(self, session, initial=None):
        self.session, self.names = session, [port.name for port in session.get_outputs()]
        pasts = (port for port in session.get_inputs() if port.name.startswith("past"))
        self.state = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in pasts}
        self.state |= initial or {}

    def stream(self, initial=None):
        return FedBack(self.session, initial)

    def run(self, inputs):
        results = dict(zip(self.names, self.session.run(None, inputs | self.state), strict=True))
        for name in self.names[1:]:
            if results[name].size:
                self.state[name.replace("present", "past_key_values")] = results[name]
        return results


def engines(path, options):
    def session(library):
        settings = library.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = options.threads, 3
        return FedBack(library.InferenceSession(path, settings))

    model = abut.load(path, device=options.device, threads=options.threads, fallback=False)
    return {"a stream": model, "abut.ort": session(abut.ort), BASELINE: session(onnxruntime)}


def prompt_of(repository, length):
    text = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    return AutoTokenizer.from_pretrained(repository)(text, verbose=False).input_ids[:length]


def timed(starts):
    """For each engine, the median seconds to the first token, each later one, and the last."""
    times, tokens = {name: ([], [], []) for name in starts}, {}
    for turn in range(-2, TURNS):
        for name, start in starts.items():
            wait_until_idle()
            tokens[name], marks = [], [time.perf_counter()]
            for token in start():
                tokens[name].append(token)
                marks.append(time.perf_counter())
            first, *later = np.diff(marks)
            for kept, seconds in zip(
                times[name], (first, np.mean(later), sum(later, first)), strict=True
            ):
                kept += [seconds] * (turn >= 0)
    assert len(set(map(tuple, tokens.values()))) == 1, tokens
    return {name: list(map(statistics.median, found)) for name, found in times.items()}, tokens


def show(what, times, column):
    cells = (f"{name} {own[column] * 1e3:.4g} ms" for name, own in times.items())
    *others, last = (own[column] for own in times.values())
    speeds = "".join(f"; {last / seconds:.2f} times the last one's speed" for seconds in others)
    print(f"{what}: {', '.join(cells)}{speeds}", flush=True)


def show_bandwidth(name, length, start, options):
    """Tokens take turns with a plain read of as many bytes, since the machine's rate changes."""
    nbytes = int(BYTES[name][0] + length * BYTES[name][1])
    block, tokens, shares = torch.ones(nbytes // 4), start(), []
    torch.set_num_threads(options.threads)
    for _ in range(TOKENS // 4):
        wait_until_idle()
        token = min(timeit.repeat(lambda: next(tokens), number=1, repeat=4))
        wait_until_idle()
        shares.append((min(timeit.repeat(block.sum, number=1, repeat=3)) / token, nbytes / token))
    share, rate = map(statistics.median, zip(*shares, strict=True))
    print(f"  at best {rate / 1e9:.0f} GB/s, {share:.0%} of the rate at which PyTorch sums as much")


def text(name, options):
    (repository, lengths), models = TEXTS[name], engines(options.folder / f"{name}.onnx", options)
    for length in lengths:
        prompt = prompt_of(repository, length)
        starts = {
            engine: lambda model=model, prompt=prompt: generate(model.stream(), prompt, -1, TOKENS)
            for engine, model in models.items()
        }
        times, _ = timed(starts)
        show(f"{name}, a prompt of {length}", times, 0)
        show(f"{name}, each token after it", times, 1)
        show_bandwidth(name, length, starts["a stream"], options)


def speech(options):
    import librosa

    processor = AutoProcessor.from_pretrained("openai/whisper-tiny")
    samples, rate = librosa.load(options.speech, sr=16_000)
    features = processor(samples, sampling_rate=rate, return_tensors="np").input_features
    marks = processor.tokenizer.convert_tokens_to_ids(START), processor.tokenizer.eos_token_id
    encoders, decoders = (
        engines(options.folder / f"whisper_{half}.onnx", options) for half in ("encoder", "decoder")
    )
    times, tokens = timed(
        {
            x: functools.partial(transcribe, encoders[x], decoders[x], features, *marks)
            for x in encoders
        }
    )
    show(f"whisper, {len(tokens[BASELINE])} tokens", times, 2)
    show("whisper, to the first token", times, 0)
    show("whisper, each token after it", times, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--speech", type=Path, help="a recording for Whisper")
    options = parser.parse_args()
    for name in options.names or [*TEXTS, *["whisper"] * bool(options.speech)]:
        speech(options) if name == "whisper" else text(name, options)


if __name__ == "__main__":
    main()
