"""Exports the benchmark networks to ONNX, with random weights and calibrated batch norms.

python benchmarks/export.py FOLDER [NAME ...]
"""

import os
import sys
from pathlib import Path

import torch
from catalogue import SIZES, SUITE, chosen
from torch import nn


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256, 512)):
        super().__init__()
        self.down = nn.ModuleList(map(self.level, (3, *widths), widths))
        rising = widths[:0:-1]
        self.up = nn.ModuleList(nn.ConvTranspose2d(width, width // 2, 2, 2) for width in rising)
        self.merge = nn.ModuleList(self.level(width, width // 2) for width in rising)
        self.head = nn.Conv2d(widths[0], 1, 1)

    @staticmethod
    def level(inputs, outputs):
        layers = []
        for width in (inputs, outputs):
            convolution = nn.Conv2d(width, outputs, 3, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
        return nn.Sequential(*layers)

    def forward(self, x):
        skips = []
        for level in self.down:
            x = level(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], 1))
        return self.head(x)


def build(name):
    if name == "unet":
        return UNet()
    if name == "yolov8n":
        os.environ["YOLO_OFFLINE"] = "true"
        from ultralytics.nn.tasks import DetectionModel

        network = DetectionModel("yolov8n.yaml", verbose=False)
        for module in network.modules():
            if hasattr(module, "forward_split"):
                module.forward = module.forward_split
        network.model[-1].export, network.model[-1].format = True, "onnx"
        return network
    if name in SUITE:
        import torchvision

        plain = {"aux_logits": False, "init_weights": False}
        options = plain if name in ("googlenet", "inception_v3") else {}
        return torchvision.models.get_model(name, **options)
    import timm

    return timm.create_model(name)


def calibrated(name, size):
    """With random weights, activations vanish unless the batch norms have seen some."""
    torch.manual_seed(0)
    network = build(name)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.uniform_(module.weight, 0.5, 1.0)
            nn.init.normal_(module.bias, 0.2, 0.2)
    with torch.no_grad():
        network.train()(torch.randn(4, 3, size, size))
    return network.eval()


def export(name, size, folder):
    """Writes NAME.onnx for batch 1 at `size`, and NAME.dynamic.onnx for any batch and size."""
    network, example = calibrated(name, size), (torch.randn(1, 3, size, size),)
    names = {"input_names": ["input"], "output_names": ["output"]}
    free = {"input": {0: "batch", 2: "height", 3: "width"}}
    for suffix, axes in ((".onnx", None), (".dynamic.onnx", free)):
        if name == "yolov8n":
            network.model[-1].dynamic = axes is not None
        path = folder / f"{name}{suffix}"
        torch.onnx.export(
            network, example, path, dynamic_axes=axes, opset_version=17, dynamo=False, **names
        )


if __name__ == "__main__":
    (destination := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for network in chosen(sys.argv[2:] or SIZES):
        export(network, SIZES[network], destination)
