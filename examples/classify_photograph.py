"""Classifies a photograph with a trained DenseNet-121, none of whose joins copy anything.

pip install ".[examples]"
python examples/classify_photograph.py [IMAGE]

The first run downloads 32 MB of weights from Hugging Face. PyTorch only exports the network and
prepares the image; abut runs it.
"""

from __future__ import annotations

import io
import sys
import warnings

import skimage.data
import timm
import torch
from PIL import Image, ImageOps

import abut

NETWORK = "hf-hub:timm/densenet121.ra_in1k"


def to_onnx(network: torch.nn.Module, example: torch.Tensor) -> bytes:
    file = io.BytesIO()
    # The older exporter needs no further packages.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(network, (example,), file, dynamo=False)
    return file.getvalue()


def main(path: str | None = None) -> None:
    photograph = Image.open(path) if path else Image.fromarray(skimage.data.coffee())
    network = timm.create_model(NETWORK, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    batch = prepare(ImageOps.exif_transpose(photograph).convert("RGB"))[None]

    model = abut.load(to_onnx(network, batch))
    print(model.explain())

    best = model(batch)[0].softmax(0).topk(3)
    classes = timm.data.ImageNetInfo()
    for probability, index in zip(best.values.tolist(), best.indices.tolist(), strict=True):
        print(f"{probability:6.1%}  {classes.index_to_description(index)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
