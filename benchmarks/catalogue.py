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
