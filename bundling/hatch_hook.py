"""Puts MXNet's CPU build into our wheel, as the private package ``_zoo_mxnet``.

MXNet 1.9.1 declares ``numpy<2`` and will have no further release. As a requirement it would downgrade
the user's NumPy, and could not be installed at all from Python 3.13 on.
"""

import subprocess
import sys
import tempfile
from email.parser import HeaderParser
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_VERSION = "1.9.1"


class BundleMXNet(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._download = tempfile.TemporaryDirectory()
        folder, root = Path(self._download.name), Path(self.root)
        _fetch_mxnet(folder)
        files = {
            folder / "mxnet": "_zoo_mxnet/mxnet",
            folder / "dmlc_tracker": "_zoo_mxnet/dmlc_tracker",
            # MXNet has the same licence, but its wheel lacks the file.
            root / "LICENSE": "_zoo_mxnet/LICENSE",
            root / "bundling/NOTICE": "_zoo_mxnet/NOTICE",
            root / "bundling/startup.py": "_zoo_mxnet/__init__.py",
            root / "bundling/startup.pth": "_zoo_mxnet.pth",
        }
        key = "force_include_editable" if version == "editable" else "force_include"
        build_data[key] = {str(source): target for source, target in files.items()}
        wheel = HeaderParser().parsestr((folder / f"mxnet-{_VERSION}.dist-info/WHEEL").read_text())
        build_data.update(tag=wheel["Tag"], pure_python=False)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._download.cleanup()


def _fetch_mxnet(folder: Path) -> None:
    options = ["--quiet", "--no-deps", "--no-compile", "--no-user", "--only-binary=:all:"]
    command = [sys.executable, "-m", "pip", "install", *options, f"--target={folder}", f"mxnet=={_VERSION}"]
    if subprocess.run(command).returncode:
        raise SystemExit(
            f"pip could not fetch mxnet=={_VERSION}, which goes into Symbol Zoo's wheel. That needs Linux "
            "on x86-64, and a package index: pip's own, also under uv, or the one in PIP_INDEX_URL."
        )
