"""`python -m abut.ort SCRIPT ARGUMENT ...`, or with `-m MODULE`: runs it with abut installed."""

import runpy
import sys
from pathlib import Path

from abut.ort import install


def main() -> None:
    is_module = sys.argv[1:2] == ["-m"]
    del sys.argv[: 1 + is_module]
    if not sys.argv or sys.argv[0].startswith("-"):
        sys.exit("usage: python -m abut.ort (SCRIPT | -m MODULE) [ARGUMENT ...]")
    if not is_module and not Path(sys.argv[0]).exists():
        sys.exit(f"cannot run {sys.argv[0]!r}: there is no such file")
    install()
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
