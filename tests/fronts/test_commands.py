"""Every command but `run`."""

import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from oracle import model_of, node, normal, weights
from support import run_python

import abut
from abut.backends import cache
from abut.cli import bench, demo
from abut.cli.peers import Runtime

AWKWARD = "[bold]:smile:\x1b[2J<script>\n&"
AWKWARD_SHOWN = r"[bold]:smile:\x1b[2J<script>\n&"


def save_network(free=None):
    """One of its joins is free. The other has to copy the network's input."""
    graph = abut.Graph()
    x = graph.input("x", (1, 8, 6, 6), free=free)
    joined = graph.concat([graph.conv(x, weights(8, 8, 1, 1, seed=n)) for n in (0, 1)], name="free")
    mixed = graph.conv(joined, weights(8, 16, 1, 1))
    graph.output(graph.concat([x, mixed], name=AWKWARD), "y")
    graph.save("model.onnx")


def test_version_and_help_load_no_compiler():
    printed = run_python("""
        import sys
        from abut.cli import main
        for arguments in (["--version"], ["--help"], [], ["run", "--help"]):
            assert main(arguments) == 0
        assert not {"onnx", "llvmlite"} & sys.modules.keys()
    """)
    assert printed.startswith(f"abut {abut.__version__}\n") and "explain" in printed


def test_demo(command, capsys):
    result = command.json("demo")
    network = result["network"]
    assert network["joins_removed"] == network["joins"] > 0 and network["error"] < 1e-5
    assert network["ways"]["copied"]["copied_bytes"] == network["saved_bytes"]
    demo.show(result)
    assert "18 of 18 joins removed" in capsys.readouterr().out


def test_explain_gives_the_report(command):
    save_network()
    result, report = command.json("explain", "model.onnx"), abut.load("model.onnx").explain()
    assert result.items() >= report.to_dict().items()
    text = command.text("explain", "model.onnx")
    assert "1 of 2 are free" in text and report.joins[1].reason in text
    *findings, copy = str(report).splitlines()
    assert "\n".join(findings) in text and report.joins[1].reason in copy
    assert AWKWARD_SHOWN in text and "\x1b" not in text


def test_names_survive_an_ascii_locale(command, monkeypatch):
    save_network()
    Path("model.onnx").rename("café.onnx")
    assert "café.onnx" in command.text("explain", "café.onnx")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    printed = run_python("from abut.cli import main; main(['explain', 'café.onnx'])")
    assert r"caf\xe9.onnx" in printed


def test_open_shapes(command):
    save_network(free={0: "batch"})
    assert command.json("explain", "model.onnx")["shapes"] == {"x": [1, 8, 6, 6]}
    save_network(free={0: "batch", 2: "height"})
    assert "--shape x=?x8x?x6" in command.error("explain", "model.onnx")
    assert "expected some of ['x']" in command.error("explain", "model.onnx", "--shape", "z=1")
    for shape in ("2x8x3x6", "x=2,8,3,6"):
        result = command.json("explain", "model.onnx", "--shape", shape)
        assert result["joins"][0]["bytes"] == 2 * 16 * 3 * 6 * 4


def save_decoder():
    ports = {
        "new": (np.float32, ("batch", "length")),
        "past": (np.float32, ("batch", "past.0")),
        "mask": (np.float32, ("batch", "past.0 + length")),
    }
    nodes = [node("Concat", "past new", "all", axis=1), node("Mul", "all mask", "y")]
    onnx.save(model_of(nodes, ports, "y"), "model.onnx")


@pytest.mark.parametrize(
    ("options", "batch"),
    [
        ("--size length=3 --size past.0=4", 1),
        ("--size length=3 --size past.0=4 --size batch=2", 2),
        ("--shape new=5x3 --size past.0=4", 5),
    ],
)
def test_sizes_by_name(command, options, batch):
    save_decoder()
    shapes = command.json("explain", "model.onnx", *options.split())["shapes"]
    assert shapes == {"new": [batch, 3], "past": [batch, 4], "mask": [batch, 7]}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("explain --size length=3", "give --size past.0=? or --shape past=?x?"),
        ("explain --size width=3", "['width']; expected some of ['batch', 'length', 'past.0']"),
        ("explain --size 3", "expected NAME=SIZE"),
        ("explain --size length=1..3", "only bench"),
        ("bench --size length=-1", "expected whole numbers"),
        ("bench --size length=9..3", "rising ranges"),
        ("bench --shape new=1x3..9:0", "rising ranges"),
        ("bench --size length=2..9 --size past.0=1 --shape mask=1x2", "with new 1x"),
    ],
)
def test_bad_sizes(command, arguments, words):
    save_decoder()
    assert words in command.error(*arguments.split(), "model.onnx")


def test_bench_gives_each_runtime_the_same_changing_sizes(command, monkeypatch):
    seen = {"numpy": [], "onnx": []}

    def peer(name, most_calls):
        def call(inputs):
            seen[name].append(inputs["mask"].shape)
            assert len(seen[name]) < most_calls, "worn out"
            return [np.hstack([inputs["past"], inputs["new"]]) * inputs["mask"]]

        return lambda *setting: Runtime(call, "float32")

    peers = {"onnxruntime": bench.PEERS["onnxruntime"], "numpy": peer("numpy", np.inf)}
    monkeypatch.setattr(bench, "PEERS", peers | {"onnx": peer("onnx", 23)})
    save_decoder()
    options = ("--shape", "new=1..2x4", "--size", "past.0=0..20:10", "--seconds", "0.01")
    result = command.json("bench", "model.onnx", *options)
    assert (result["shapes"]["mask"], result["largest_shapes"]["mask"]) == ([1, 4], [2, 24])
    assert set(seen["numpy"]) == {(batch, n) for batch in (1, 2) for n in (4, 14, 24)}
    assert seen["onnx"] == seen["numpy"][:23] and "worn out" in result["absent"]["onnx"]
    assert [one["name"] for one in result["runtimes"]] == ["abut", *peers]
    assert len({(one["calls"], one["largest_difference"]) for one in result["runtimes"]}) == 1
    assert "mask 1..2x4..24" in command.text("bench", "model.onnx", *options)


def test_an_input_that_decides_a_shape(command):
    inputs = {"x": normal(1, 1, 2, 2), "scales": np.float32([1, 1, 2, 3])}
    nodes = [node("Resize", "x - scales", "r"), node("Concat", "r r", "y", axis=1)]
    onnx.save(model_of(nodes, inputs, "y"), "model.onnx")
    np.save("scales.npy", inputs["scales"])
    assert "on zeros" in command.error("explain", "model.onnx")
    result = command.json(
        "explain", "model.onnx", "--input", "scales=scales.npy", "--html", "a.html"
    )
    assert result["joins"][0]["bytes"] == 2 * 4 * 6 * 4


def test_the_page_draws_each_block_and_keeps_names_as_text(command):
    save_network()
    result = command.json("explain", "model.onnx", "--html", "page.html")
    page = Path("page.html").read_text(encoding="utf-8")
    body = ElementTree.fromstring(page[page.index("<body>") : page.index("</html>")])
    kinds = ["join" if block["is_join"] else "tensor" for block in result["blocks"]]
    assert [box.get("class") for box in body.iter("rect")] == kinds and "join" in kinds
    cells = {cell.text for cell in body.iter("td")}
    assert cells >= {AWKWARD_SHOWN, *(step["kernel"] for step in result["profile"]["steps"])}
    assert "<script" not in page and "http" not in page


@pytest.mark.filterwarnings("default")
def test_a_fallback_is_a_warning_of_one_line(command):
    onnx.save(model_of([node("Det", "x", "y")], {"x": normal(3, 3)}, "y"), "model.onnx")
    assert "onnx.reference: 'y'." in command.text("explain", "model.onnx", "--html", "page.html")
    assert command.notes.startswith("abut: warning: ") and command.notes.count("\n") == 1


@pytest.mark.parametrize("name", ["run", "explain", "bench"])
def test_a_bad_model(command, name):
    rest = ["a.npy"] if name == "run" else []
    assert "cannot read 'a\\nb.onnx'" in command.error(name, "a\nb.onnx", *rest)
    Path("model.onnx").write_text("not a model")
    assert "not ONNX" in command.error(name, "model.onnx", *rest)


def test_bench(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    save_network()
    result = command.json("bench", "model.onnx", "--seconds", "0.01", "--threads", "1")
    ours, theirs = result["runtimes"]
    assert (ours["name"], theirs["name"], result["threads"]) == ("abut", "onnxruntime", 1)
    assert theirs["largest_difference"] < 1e-5 < theirs["largest_value"]
    assert "pip install openvino" in result["absent"]["openvino"]


def test_bench_shows_16_bits_beside_float32(command):
    x, w = normal(64, 256), normal(256, 128)
    onnx.save(model_of([node("MatMul", "x w", "y")], {"x": x}, "y", {"w": w}), "model.onnx")
    options = ("bench", "model.onnx", "--precision", "bfloat16", "--seconds", "0.01")
    narrow, wide, peer = command.json(*options)["runtimes"]
    assert [x["precision"] for x in (narrow, wide, peer)] == ["bfloat16", "float32", "float32"]
    assert wide["relative_error"] == 0 and peer["relative_error"] < 1e-6
    assert 1e-4 < narrow["relative_error"] < 1e-2
    assert "Errors are from abut (float32)" in command.text(*options)


def test_bench_reports_peers_that_differ_or_fail(command, monkeypatch):
    def wrong(path, *setting):
        return Runtime(
            lambda inputs: [abut.load(path).run(inputs)["y"] + np.float32(0.25)], "float32"
        )

    def broken(*setting):
        raise RuntimeError("no such\noperator")

    monkeypatch.setattr(bench, "PEERS", {"numpy": wrong, "onnx": broken})
    save_network()
    text = command.text("bench", "model.onnx", "--seconds", "0.01")
    assert "2.5e-01" in text and "onnx was not timed, as it failed: no such operator" in text


def test_devices_say_how_to_get_a_missing_extra():
    printed = run_python("""
        import sys
        from abut.cli import main
        sys.modules.update(dict.fromkeys(["wgpu", "pyopencl", "cuda"]))
        assert main(["devices"]) == 0
    """)
    assert "cpu" in printed
    for extra in ("vulkan", "opencl", "cuda"):
        assert f"[{extra}]" in printed


def test_cache(command, monkeypatch, tmp_path):
    monkeypatch.setenv("ABUT_CACHE_DIR", str(tmp_path))
    assert command.json("cache")["kernels"] == 0
    cache.compiled("source", "compiler", lambda: b"code")
    other = cache.folder() / "notes.txt"
    other.write_text("")
    assert command.json("cache")["kernels"] == 1
    assert "Removed 1" in command.text("cache", "--clear")
    assert list(cache.folder().iterdir()) == [other]
