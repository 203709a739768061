"""Takes ``benchmarks.gpu`` to a machine that has PyTorch, timm and pytest, but no network.

``make`` gathers what such a machine lacks into ``gpu-kit/``. ``run`` needs only Python's own library, and
installs nothing.
"""

import argparse
import ctypes.util
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
KIT = REPOSITORY / "gpu-kit"
_PACKAGES = (
    *("mxnet==1.9.1", "graphviz", "simplejpeg", "cykooz.resizer", "tensorboardX", "hydra-core", "omegaconf"),
    *("requests", "urllib3", "idna", "certifi", "charset-normalizer"),
    *("hypothesis", "sortedcontainers", "psutil"),
)
_WITHOUT_A_WHEEL = "antlr4-python3-runtime"
# MXNet's wheel links these and does not hold them.
_LIBRARIES = {"gomp": "libgomp.so.1", "quadmath": "libquadmath.so.0"}
# With these, the kit and the repository together stay under 64 MiB.
_PHOTOS = 40


def make(python_version: str, photos: Path | None) -> None:
    shutil.rmtree(KIT, ignore_errors=True)
    (KIT / "libraries").mkdir(parents=True)
    pip, options = (
        [sys.executable, "-m", "pip"],
        ["-q", "--no-deps", "-c", str(REPOSITORY / "constraints.txt")],
    )
    target = ["--only-binary=:all:", f"--python-version={python_version}", f"--dest={KIT}"]
    subprocess.run([*pip, "download", *options, *target, *_PACKAGES], check=True)
    subprocess.run([*pip, "wheel", *options, f"--wheel-dir={KIT}", _WITHOUT_A_WHEEL], check=True)
    for library in _LIBRARIES.values():
        shutil.copyfile(next(Path("/usr").glob(f"lib*/**/{library}")), KIT / "libraries" / library)
    if photos:
        (KIT / "photos").mkdir()
        for photo in sorted(photos.iterdir())[:_PHOTOS]:
            shutil.copyfile(photo, KIT / "photos" / photo.name)
    size = sum(path.stat().st_size for path in KIT.rglob("*") if path.is_file())
    print(f"Wrote {KIT.name}/, {size / 2**20:.1f} MiB, for Python {python_version}.")


def run(arguments: list[str]) -> int:
    wheels = list(KIT.glob("*.whl"))
    if not wheels:
        sys.exit(
            f"Error: {KIT} holds no wheels. Run `make gpu-kit` on a machine with a network, and copy it."
        )
    with tempfile.TemporaryDirectory() as site:
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        environment = os.environ | {"PYTHONPATH": _search_path("PYTHONPATH", REPOSITORY, site)}
        if not all(map(ctypes.util.find_library, _LIBRARIES)):
            environment["LD_LIBRARY_PATH"] = _search_path("LD_LIBRARY_PATH", KIT / "libraries")
        photos = [f"--photos={KIT / 'photos'}"] if (KIT / "photos").is_dir() else []
        command = [sys.executable, "-m", "benchmarks.gpu", "--minutes=9", *photos, *arguments]
        return subprocess.run(command, env=environment).returncode


def _search_path(variable: str, *first: Path | str) -> str:
    return os.pathsep.join(filter(None, [*map(str, first), os.environ.get(variable)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    making = commands.add_parser("make", help="Gather the kit.")
    making.add_argument("--python-version", default="3.12", help="That of the machine with the GPU.")
    making.add_argument("--photos", type=Path, help="A folder of JPEGs.")
    commands.add_parser("run", help="Run benchmarks.gpu with it, passing on any options.", add_help=False)
    given, others = parser.parse_known_args()
    if given.command == "run":
        sys.exit(run(others))
    parser.parse_args()  # Refuses the others.
    make(given.python_version, given.photos)


if __name__ == "__main__":
    main()
