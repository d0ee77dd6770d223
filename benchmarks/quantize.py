"""Quantizes the models of export.py and fetch.py with ONNX Runtime's own tools.

python benchmarks/quantize.py FOLDER DESTINATION [NAME.FORM ...]

A form is qdq, qoperator, dynamic or 4bit. The first two have unsigned activations and signed
weights with a scale for each channel, which is what both peers run fastest.
"""

import logging
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from catalogue import SIZES, SUITE
from onnxruntime import quantization
from real_models import picture

TRAINED = {"trained_densenet121": "densenet121", "trained_resnet50": "resnet50"}
STATIC = [f"{name}.{form}" for form in ("qdq", "qoperator") for name in (*SUITE, *TRAINED)]
OTHERS = ["minilm.hub", "trained_resnet50.dynamic", "smollm2.4bit"]
_CALIBRATION = ("astronaut", "coffee", "rocket", "immunohistochemistry")


def images(name, subjects=_CALIBRATION):
    """Photographs for a trained network, and noise for one with random weights."""
    if name in TRAINED:
        return [(picture(224, 224, subject) - 0.45) / 0.225 for subject in subjects]
    random = np.random.default_rng(len(subjects))
    return [random.standard_normal((1, 3, SIZES[name], SIZES[name]), np.float32) for _ in subjects]


class Reader(quantization.CalibrationDataReader):
    def __init__(self, port, arrays):
        self.inputs = ({port: x} for x in arrays)

    def get_next(self):
        return next(self.inputs, None)


def quantize(source, name, form, path):
    if form == "hub":
        from huggingface_hub import hf_hub_download

        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), path)
    elif form == "4bit":
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        # Level 4 lets an engine round the activations to 8 bits, which is the peer's fastest way.
        quantizer = MatMulNBitsQuantizer(
            onnx.load(source), block_size=32, is_symmetric=True, accuracy_level=4
        )
        quantizer.process()
        onnx.save(quantizer.model.model, path)
    elif form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
    else:
        with tempfile.TemporaryDirectory() as folder:
            prepared = Path(folder, "prepared.onnx")
            quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
            formats = quantization.QuantFormat
            quantization.quantize_static(
                prepared,
                path,
                Reader(onnx.load(prepared).graph.input[0].name, images(name)),
                formats.QDQ if form == "qdq" else formats.QOperator,
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
            )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    (destination := Path(sys.argv[2])).mkdir(parents=True, exist_ok=True)
    for model in sys.argv[3:] or STATIC + OTHERS:
        name, form = model.split(".")
        original = Path(sys.argv[1], f"{TRAINED.get(name, name)}.onnx")
        if not (link := destination / f"{name}.float.onnx").exists():
            link.symlink_to(original.resolve())
        quantize(original, name, form, destination / f"{model}.onnx")
