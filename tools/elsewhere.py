"""Runs Python on this checkout somewhere else than `make test` does. It needs Debian on x86-64.

python tools/elsewhere.py PLACE ARGUMENT ...

| PLACE | is |
| arm | Debian's Python for 64-bit Arm, under QEMU as a Neoverse N1 |
| windows | conda-forge's Python for Windows, under Wine; it needs wine64 and micromamba |
| oldest | this Python, with the lowest versions that pyproject.toml admits |

Each is set up at its first use, in a folder under .elsewhere.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FOR_TESTS = ["hypothesis", "onnxruntime", "pytest"]


def call(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def fetch_wheels(folder, python, platforms, *more):
    options = [f"--platform={one}" for one in platforms]
    options += [f"--python-version={python}", "--only-binary=:all:", f"--target={folder}"]
    wanted = [*PROJECT["dependencies"], *FOR_TESTS, *more]
    call(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *options, *wanted)


def set_up_arm(home):
    for part in ("lists/partial", "archives/partial", "system/proc"):
        (home / part).mkdir(parents=True)
    (home / "status").touch()
    # An apt of its own, which knows of no installed package and changes nothing outside.
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "APT::Sandbox::User": "root",
        "Debug::NoLocking": 1,
        "Dir::Cache": home,
        "Dir::Cache::Archives": home / "archives",
        "Dir::State::Lists": home / "lists",
        "Dir::State::status": home / "status",
    }
    apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
    call(*apt, "update")
    call(*apt, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6")
    for package in home.glob("archives/*.deb"):
        call("dpkg", "--extract", package, home / "system")
    real = (home / "system/usr/bin/python3").resolve()
    glibcs = (f"manylinux_2_{minor}_aarch64" for minor in range(17, 37))
    fetch_wheels(
        home / "site", real.name.removeprefix("python"), ["manylinux2014_aarch64", *glibcs]
    )
    # LLVM reads the core's name and features from here. QEMU looks in its own root first.
    core = {
        "processor": 0,
        "Features": "fp asimd atomics fphp asimdhp asimddp",
        "CPU implementer": "0x41",
        "CPU part": "0xd0c",
    }
    (home / "system/proc/cpuinfo").write_text("".join(f"{k}\t: {v}\n" for k, v in core.items()))
    # As `sys.executable`, it also puts the processes that tests start under the emulator.
    python = home / "system/usr/bin/python"
    emulated = ["qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", home / "system", "-0", python]
    python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, [*emulated, real]))} "$@"\n')
    python.chmod(0o755)
    # The emulator would take minutes over what the host does in seconds, to the same bytes.
    if real.name == f"python3.{sys.version_info.minor}":
        packages = (home / "site" / name for name in ("numpy", "onnx", "_pytest", "hypothesis"))
        compiling = [sys.executable, "-m", "compileall", "-qq", "-x", "/tests?/", *packages]
        subprocess.run([*compiling, real.parents[1] / "lib" / real.name], check=False)


def on_arm(home):
    return [home / "system/usr/bin/python"], {"PYTHONPATH": f"{ROOT / 'src'}:{home / 'site'}"}


def set_up_windows(home):
    create = ["create", "--quiet", "--yes", "--platform=win-64", "--channel=conda-forge"]
    call("micromamba", *create, f"--prefix={home / 'python'}", "python=3.12")
    fetch_wheels(home / "site", "3.12", ["win_amd64"], "colorama")
    (home / "python/DLLs/_wmi.pyd").unlink()  # Wine 8 aborts in it, and Python can do without
    _, settings = on_windows(home)
    for command in (["wineboot", "--init"], ["winecfg", "-v", "win10"]):
        call("wine", *command, env=os.environ | settings, stdin=subprocess.DEVNULL)


def on_windows(home):
    python = home / "python"
    return ["wine", python / "python.exe"], {
        "PYTHONPATH": f"Z:{ROOT / 'src'};Z:{home / 'site'}",
        "WINEPATH": f"Z:{python};Z:{python / 'Library/bin'}",
        "WINEPREFIX": str(home / "wine"),
        "WINEDEBUG": "-all",
        # No offers to install .NET or a browser, no debugger, and Microsoft's own C library.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=;ucrtbase=n,b",
    }


def set_up_oldest(home):
    call(sys.executable, "-m", "venv", home)
    extras = PROJECT["optional-dependencies"]
    bounded = [*PROJECT["dependencies"], *extras["opencl"], *extras["vulkan"]]
    lowest = [one.partition(",")[0].replace(">=", "==") for one in bounded]
    call(home / "bin/pip", "install", "--quiet", *lowest, *FOR_TESTS)


def on_oldest(home):
    return [home / "bin/python"], {"PYTHONPATH": str(ROOT / "src")}


PLACES = {
    "arm": (set_up_arm, on_arm),
    "windows": (set_up_windows, on_windows),
    "oldest": (set_up_oldest, on_oldest),
}


def main(place, *arguments):
    (set_up, locate), home = PLACES[place], ROOT / ".elsewhere" / place
    stamp = home / hashlib.sha256(repr(PROJECT["dependencies"]).encode()).hexdigest()
    if not stamp.exists():
        shutil.rmtree(home, ignore_errors=True)
        set_up(home)
        stamp.touch()
    command, settings = locate(home)
    # Under Wine, Python starts only if all of its streams are pipes.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*command, *arguments], env=os.environ | settings, **pipes) as process:
        process.stdin.close()
        for line in process.stdout:
            sys.stdout.buffer.write(line)
            sys.stdout.flush()
    sys.exit(process.returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
