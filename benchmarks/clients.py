"""Libraries that use ONNX Runtime, unchanged, on it and on abut. Each run is a process of its own.

pip install fastembed librosa optimum-onnx piper-tts rapidocr scikit-image silero-vad ultralytics
python benchmarks/clients.py FOLDER SPEECH [NAME ...]

The folder is for models, and SPEECH is a recording. Each library keeps its own settings, gets
varied inputs to warm up, and is then timed on others. The results must agree.
"""

import os
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import skimage

# Left alone, these report their use.
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "YOLO_OFFLINE": "true", "YOLO_VERBOSE": "false"}
WORDS = (Path(__file__).parents[1] / "docs/architecture.md").read_text().split()
WORDS = [word for word in WORDS if word.isalpha()]
TURNS = 2


def text(pick, least, most):
    start = pick(0, len(WORDS) - most)
    return " ".join(WORDS[start : start + pick(least, most)])


def picture(name, height, width):
    image = skimage.transform.resize(getattr(skimage.data, name)(), (height, width))
    return skimage.util.img_as_ubyte(image if image.ndim == 3 else skimage.color.gray2rgb(image))


# Each gives a function that draws an input, one that handles it, and how many calls to time.


def optimum(folder, speech):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    if not (folder / "smollm2").exists():
        export = ["export", "onnx", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct"]
        subprocess.run(["optimum-cli", *export, folder / "smollm2"], check=True)
    model = ORTModelForCausalLM.from_pretrained(folder / "smollm2")
    tokenizer = AutoTokenizer.from_pretrained(folder / "smollm2")

    def generate(prompt):
        inputs = tokenizer(prompt, return_tensors="pt")
        return model.generate(**inputs, max_new_tokens=16, do_sample=False).numpy()

    return lambda pick: text(pick, 5, 120), generate, 5


def fastembed(folder, speech):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    model = TextEmbedding(name, cache_dir=folder / "fastembed")

    def draw(pick):
        return [text(pick, 4, 90) for _ in range(pick(1, 6))]

    return draw, lambda texts: np.array(list(model.embed(texts))), 40


def silero(folder, speech):
    import librosa
    import silero_vad
    import torch

    model = silero_vad.load_silero_vad(onnx=True)
    samples = torch.from_numpy(librosa.load(speech, sr=16_000)[0])

    def find(part):
        return np.array([list(x.values()) for x in silero_vad.get_speech_timestamps(part, model)])

    return lambda pick: samples[pick(0, 50_000) :][: pick(50_000, 250_000)], find, 30


def piper(folder, speech):
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    stem = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", stem + x) for x in ("", ".json")))
    quiet = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)  # or no two runs would agree

    def speak(words):
        return np.concatenate([x.audio_float_array for x in voice.synthesize(words, quiet)])

    return lambda pick: text(pick, 3, 20), speak, 12


def ultralytics(folder, speech):
    """Its weights are random, so that only the best scores can be compared."""
    import torch
    from ultralytics import YOLO

    if not (path := folder / "yolov8n.onnx").exists():
        torch.manual_seed(0)
        exported = YOLO("yolov8n.yaml").export(format="onnx", dynamic=True, simplify=False)
        Path(exported).replace(path)
    model, names = YOLO(path, "detect"), ["astronaut", "coffee", "chelsea", "rocket"]

    def detect(image):
        return model(image, conf=1.5e-4, max_det=5)[0].boxes.conf.numpy()

    return lambda pick: picture(names[pick(0, 3)], pick(200, 900), pick(200, 900)), detect, 30


def rapidocr(folder, speech):
    from rapidocr import RapidOCR

    engine = RapidOCR(params={"Global.log_level": "error"})
    return (
        lambda pick: picture("page", pick(190, 500), pick(380, 1000)),
        lambda image: np.array(engine(image).txts),
        6,
    )


CLIENTS = {x.__name__: x for x in (optimum, fastembed, silero, piper, ultralytics, rapidocr)}


def measure(name, folder, speech, report):
    draw, handle, count = CLIENTS[name](Path(folder), speech)
    pick = random.Random(0).randint
    for _ in range(max(count // 2, 4)):
        handle(draw(pick))
    inputs = [draw(pick) for _ in range(count)]
    start, results = time.perf_counter(), list(map(handle, inputs))
    Path(report).write_bytes(pickle.dumps(((time.perf_counter() - start) / count, results)))


def compare(name, folder, speech):
    times, results = {"ONNX Runtime": [], "abut": []}, {}
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report")
        for runtime in [*times] * TURNS:
            start = [sys.executable, *["-m", "abut.ort"] * (runtime == "abut"), Path(__file__).resolve()]
            subprocess.run([*start, "--measure", name, folder, speech, report], check=True, cwd=folder)
            seconds, results[runtime] = pickle.loads(report.read_bytes())
            times[runtime].append(seconds * 1e3)
    for theirs, ours in zip(*results.values(), strict=True):
        if theirs.dtype.kind == "f":
            assert np.linalg.norm(ours - theirs) <= 2e-3 * np.linalg.norm(theirs), name
        else:
            assert np.array_equal(ours, theirs), (ours, theirs)
    theirs, ours = map(statistics.median, times.values())
    print(f"| {name} | {theirs:.3g} | {ours:.3g} | {theirs / ours:.2f} |", flush=True)
    return theirs / ours


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        measure(*sys.argv[2:])
    else:
        places = [Path(one).resolve() for one in sys.argv[1:3]]
        ratios = [compare(name, *places) for name in sys.argv[3:] or CLIENTS]
        print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}")
