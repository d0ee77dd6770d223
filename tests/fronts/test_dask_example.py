"""The Dask example, on a local cluster of two worker processes."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from oracle import assert_close, expected, normal, weights

import abut

EXAMPLE = Path(__file__).parents[2] / "examples" / "dask_inference.py"


def test_good_files_are_done_and_a_bad_one_is_named(tmp_path):
    graph = abut.Graph()
    x = graph.input("x", (1, 8, 6, 6), free={0: "batch"})
    graph.output(graph.concat([graph.conv(x, weights(8, 8, 1, 1)), x]), "y")
    graph.save(tmp_path / "model.onnx")
    batches = {f"batch.{size}": normal(size, 8, 6, 6) for size in range(1, 7)}
    for name, batch in (batches | {"bad": normal(3)}).items():
        np.save(tmp_path / f"{name}.npy", batch)

    command = [sys.executable, EXAMPLE, "model.onnx", ".", "results", "--workers", "2"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (finished.returncode, finished.stdout) == (1, "6 of 7 files done\n"), finished.stderr
    assert "bad.npy: input 'x' has shape (3,)" in finished.stderr
    assert {file.stem for file in (tmp_path / "results").iterdir()} == batches.keys()
    for name, batch in batches.items():
        with np.load(tmp_path / "results" / f"{name}.npz") as results:
            assert_close(results, expected(graph, {"x": batch}))
