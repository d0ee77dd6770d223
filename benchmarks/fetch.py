"""Fetches or exports the models that real_models.py and trained.py run, as people would get them.

pip install timm optimum-onnx scikit-image silero-vad rapidocr
python benchmarks/fetch.py FOLDER [NAME ...]

The name `trained` stands for all those of trained.py.
"""

import importlib.util
import itertools
import shutil
import sys
import tempfile
from pathlib import Path

import skimage
import timm
import torch
import torchvision
from catalogue import chosen
from huggingface_hub import hf_hub_download
from optimum.exporters.onnx import main_export
from torch import nn


def from_wheel(package, file):
    folder = importlib.util.find_spec(package).submodule_search_locations[0]
    return lambda path: shutil.copy(Path(folder, file), path)


def from_hub(repository, file):
    return lambda path: shutil.copy(hf_hub_download(repository, file), path)


def by_optimum(repository, task, file="model.onnx"):
    def make(path):
        with tempfile.TemporaryDirectory() as folder:
            main_export(repository, folder, task, do_validation=False)
            shutil.copy(Path(folder, file), path)

    return make


def export(network, inputs, free, path):
    torch.onnx.export(
        network.eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        dynamic_axes=free,
        opset_version=17,
        dynamo=False,
    )


def from_timm(name):
    free = {"image": {0: "batch", 2: "height", 3: "width"}}
    example = {"image": torch.rand(1, 3, 224, 224)}
    return lambda path: export(timm.create_model(name, pretrained=True), example, free, path)


def detector(name):
    """With a trained backbone. The heads are random, and scaled so that they do find things."""

    def make(path):
        network = torchvision.models.get_model(name, weights_backbone=None, num_classes=21)
        trained = timm.create_model("resnet50.a1_in1k", pretrained=True).state_dict()
        network.backbone.body.load_state_dict(trained, strict=False)
        with torch.no_grad():
            network.roi_heads.box_predictor.cls_score.weight *= 4
        image = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1) / 255
        export(network, {"images": image[None]}, {"images": {2: "height", 3: "width"}}, path)

    return make


class Recogniser(nn.Module):
    """CRNN: convolutions over a line of text, then two LSTM layers that each run both ways."""

    def __init__(self, widths=(1, 64, 128, 256, 256, 512), hidden=256, characters=97):
        super().__init__()
        layers = []
        for number, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            pool = nn.MaxPool2d((2, 2 if number < 2 else 1))
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), pool]
        self.features = nn.Sequential(*layers)
        self.lstm = nn.LSTM(widths[-1], hidden, 2, bidirectional=True)
        self.head = nn.Linear(2 * hidden, characters)

    def forward(self, image):
        return self.head(self.lstm(self.features(image).squeeze(2).permute(2, 0, 1))[0])


class Tagger(nn.Module):
    """Gives a tag to each word of a padded batch of sentences."""

    def __init__(self, words=20_000, width=128, hidden=256, tags=17):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.gru = nn.GRU(width, hidden, 2, bidirectional=True)
        self.head = nn.Linear(2 * hidden, tags)

    def forward(self, words, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.embedding(words), lengths)
        return self.head(nn.utils.rnn.pad_packed_sequence(self.gru(packed)[0])[0]).log_softmax(-1)


def recogniser(path):
    free = {"image": {0: "batch", 3: "width"}}
    export(Recogniser(), {"image": torch.rand(1, 1, 32, 100)}, free, path)


def tagger(path):
    inputs = {"words": torch.ones(5, 2, dtype=torch.int64), "lengths": torch.tensor([5, 3])}
    export(Tagger(), inputs, {"words": {0: "length", 1: "batch"}, "lengths": {0: "batch"}}, path)


WHISPER = ("openai/whisper-tiny", "automatic-speech-recognition-with-past")
MAKERS = {
    "silero": from_wheel("silero_vad", "data/silero_vad.onnx"),
    "whisper_encoder": by_optimum(*WHISPER, "encoder_model.onnx"),
    "whisper_decoder": by_optimum(*WHISPER, "decoder_model_merged.onnx"),
    "smollm2": by_optimum("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"),
    "gpt2": by_optimum("openai-community/gpt2", "text-generation-with-past"),
    "vit": by_optimum("google/vit-base-patch16-224", "image-classification"),
    "minilm": from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "dinov2": by_optimum("facebook/dinov2-small", "feature-extraction"),
    "faster_rcnn": detector("fasterrcnn_resnet50_fpn"),
    "mask_rcnn": detector("maskrcnn_resnet50_fpn"),
    "piper": from_hub(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
    "kokoro": from_hub("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "ocr_detector": from_wheel("rapidocr", "models/PP-OCRv6_det_small.onnx"),
    "ocr_recogniser": from_wheel("rapidocr", "models/PP-OCRv6_rec_small.onnx"),
    "densenet121": from_timm("densenet121.ra_in1k"),
    "resnet50": from_timm("resnet50.a1_in1k"),
    "resnet18": from_timm("resnet18.a1_in1k"),
    "mobilenet_v3": from_timm("mobilenetv3_large_100.ra_in1k"),
    "mobilenet_v4": from_timm("mobilenetv4_conv_small.e2400_r224_in1k"),
    "lstm_recogniser": recogniser,
    "gru_tagger": tagger,
}

if __name__ == "__main__":
    (destination := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for model in chosen(sys.argv[2:] or MAKERS):
        torch.manual_seed(0)
        MAKERS[model](destination / f"{model}.onnx")
