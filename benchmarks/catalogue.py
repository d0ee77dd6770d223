"""The benchmark networks, each with the side of its input image."""

SUITE = {
    "squeezenet1_1": 224,
    "googlenet": 224,
    "inception_v3": 299,
    "densenet121": 224,
    "shufflenet_v2_x1_0": 224,
    "mobilenet_v2": 224,
    "unet": 256,
    "yolov8n": 640,
}

# From timm.
OTHERS = {
    "ese_vovnet19b_dw": 224,
    "vovnet39a": 224,
    "res2net50_26w_4s": 224,
    "dla34": 224,
    "ghostnet_100": 224,
    "cspdarknet53": 256,
    "resnet18": 224,
}

# From timm too: families without joins, most of whose work is in 1x1 convolutions.
JOINLESS = {
    "resnet50": 224,
    "regnetx_008": 224,
    "repvgg_a0": 224,
    "mobilenetv3_large_100": 224,
    "efficientnet_b2": 256,
    "convnext_nano": 224,
    "vit_small_patch16_224": 224,
}

# From timm too, and chosen only after the kernels and their costs were tuned.
UNSEEN = {
    "resnext50_32x4d": 224,
    "regnety_016": 224,
    "efficientnet_lite0": 224,
    "rexnet_100": 224,
    "hrnet_w18_small": 224,
    "swin_tiny_patch4_window7_224": 224,
}

SIZES = SUITE | OTHERS | JOINLESS | UNSEEN

# With trained weights, from fetch.py, each with the height and width of its input.
TRAINED = {
    "densenet121": (224, 224),
    "resnet50": (224, 224),
    "resnet18": (224, 224),
    "mobilenet_v3": (224, 224),
    "mobilenet_v4": (224, 224),
    "ocr_detector": (320, 640),
    "dinov2": (224, 224),
}


def chosen(names):
    """Networks by their own names, or by those of their sets. No name means the suite."""
    sets = {"suite": SUITE, "others": OTHERS, "joinless": JOINLESS, "unseen": UNSEEN}
    sets["trained"] = TRAINED
    return [one for name in names or ["suite"] for one in sets.get(name, [name])]
