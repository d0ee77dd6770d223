"""Times large layers of direct convolution against the processor's measured multiply-add peak."""

import numpy as np

import abut

# (side of the map, input channels, output channels, window, stride)
LAYERS = [
    (56, 256, 256, 1, 1),
    (28, 512, 512, 1, 1),
    (14, 1024, 1024, 1, 1),
    (112, 64, 128, 3, 2),
    (56, 128, 256, 3, 2),
]

if __name__ == "__main__":
    random = np.random.default_rng(0)
    for side, inputs, outputs, window, stride in LAYERS:
        g = abut.Graph("NHWC")
        x = random.standard_normal((1, side, side, inputs), np.float32)
        weights = random.standard_normal((outputs, inputs, window, window))
        g.output(g.relu(g.conv(g.input("x", x.shape), weights, stride=stride, padding="same")))
        profile = abut.load(g, threads=2).profile({"x": x}, repeats=100)
        (step,), peak = profile.steps, profile.peak_flops / 1e9
        layer = (
            f"{window}x{window}, stride {stride}, {inputs} to {outputs} channels on {side}x{side}"
        )
        print(f"{layer}: {step.gflops:.0f} of {peak:.0f} GFLOP/s, {step.gflops / peak:.0%}")
