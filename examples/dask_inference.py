"""Runs a model on many files with Dask.

pip install distributed
python examples/dask_inference.py MODEL INPUTS RESULTS [--scheduler ADDRESS]

Each .npy file in the folder INPUTS is a batch for the model's one input. Its outputs go to a .npz
file of the same name in RESULTS. On a cluster, the workers must see those two folders, but not the
model's file: a model pickles as its content, and compiles for the machine where it lands.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster, as_completed

import abut


def infer(file: Path, model: abut.Model, results: Path) -> None:
    (port,) = model.inputs
    outputs = model.run({port.name: np.load(file)})
    draft = results / f"{file.stem}.part"  # so that a worker that dies leaves no broken result
    with draft.open("wb") as archive:
        np.savez(archive, **outputs)
    draft.replace(draft.with_suffix(".npz"))


def infer_all(client: Client, model: abut.Model, files: list[Path], results: Path) -> int:
    """Gives the number of files that failed."""
    shared = client.scatter(model, broadcast=True, hash=False)  # sent once, not with every file
    futures = client.map(infer, files, model=shared, results=results, pure=False)
    sources, failures = dict(zip(futures, files, strict=True)), 0
    for future in as_completed(futures):
        if future.status != "finished":
            print(f"{sources[future]}: {future.exception()}", file=sys.stderr)
            failures += 1
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs a model on many files with Dask.")
    for name in ("model", "inputs", "results"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--scheduler", help="a cluster's address; by default, start a local one")
    parser.add_argument("--workers", type=int, default=2, help="the size of the local cluster")
    options = parser.parse_args()

    files = sorted(options.inputs.glob("*.npy"))
    if not files:
        parser.error(f"{options.inputs} has no .npy files")
    # Dask already runs a task on each core, so each run takes one thread.
    model = abut.load(options.model, threads=1)
    options.results.mkdir(parents=True, exist_ok=True)

    cluster = options.scheduler or LocalCluster(
        n_workers=options.workers, host="127.0.0.1", dashboard_address=None
    )
    with Client(cluster) as client:
        failures = infer_all(client, model, files, options.results)
        if not options.scheduler:
            client.shutdown()
    print(f"{len(files) - failures} of {len(files)} files done")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
