"""abut and its peers on the CPU, each at its best settings, behind one signature.

An engine takes a model's path, the input's shape and a thread count, and gives a function from the
input to the output.
"""

import os
import subprocess
import sys

import numpy as np

# Left alone, both of these peers report their use.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


def abut_engine(path, shape, threads, **options):
    import abut

    return abut.load(path, threads=threads, fallback=False, **options)


def onnx_runtime(path, shape, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options)
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})[0]


def openvino(path, shape, threads, precision="f32"):
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(list(shape))
    # With no precision it takes bfloat16 where the processor has it.
    settings = {"INFERENCE_NUM_THREADS": threads}
    settings |= {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    compiled = core.compile_model(model, "CPU", {"PERFORMANCE_HINT": "LATENCY", **settings})
    request = compiled.create_infer_request()
    return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]


def ncnn(path, shape, threads, vulkan=False, has_halves=False):
    """ncnn has no batches, so it takes the images in turn."""
    import ncnn

    folder = path.parent / f"{path.stem}.ncnn.{shape[2]}x{shape[3]}"
    if not folder.exists():
        folder.mkdir()
        (folder / "m.onnx").symlink_to(path.resolve())
        command = ["pnnx", "m.onnx", f"inputshape={[1, *shape[1:]]}", "fp16=0"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    network = ncnn.Net()
    network.opt.num_threads, network.opt.use_vulkan_compute = threads, vulkan
    network.opt.use_fp16_packed = network.opt.use_fp16_storage = has_halves
    network.opt.use_fp16_arithmetic, network.opt.use_bf16_storage = has_halves, False
    network.load_param(str(folder / "m.ncnn.param"))
    network.load_model(str(folder / "m.ncnn.bin"))

    def run_one(image):
        with network.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image))
            return np.array(extractor.extract("out0")[1])

    return lambda x: np.stack([run_one(image) for image in x])


def mnn(path, shape, threads):
    import MNN

    converted = path.with_suffix(".mnn")
    if not converted.exists():
        # MNN's own command would report the conversion; the module under it does not.
        arguments = ["", "-f", "ONNX", "--modelFile", str(path), "--MNNModel", str(converted)]
        program = f"import MNN, _tools; _tools.mnnconvert({arguments})"
        subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    interpreter = MNN.Interpreter(str(converted))
    session = interpreter.createSession({"numThread": threads, "precision": "high"})
    interpreter.resizeTensor(interpreter.getSessionInput(session), tuple(shape))
    interpreter.resizeSession(session)
    source, result = interpreter.getSessionInput(session), interpreter.getSessionOutput(session)
    kind = (MNN.Halide_Type_Float, MNN.Tensor_DimensionType_Caffe)
    host = MNN.Tensor(result.getShape(), *kind)

    def run(x):
        source.copyFrom(MNN.Tensor(x.shape, kind[0], x, kind[1]))
        interpreter.runSession(session)
        result.copyToHostTensor(host)
        return host.getNumpyData()

    return run


ENGINES = {
    "abut": abut_engine,
    "elide=False": lambda *arguments: abut_engine(*arguments, elide=False),
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": openvino,
    "ncnn": ncnn,
    "MNN": mnn,
}
