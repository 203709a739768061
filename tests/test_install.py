"""Installing as users do, into new environments, and the MXNet that they then get."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import REPOSITORY, but_the_slowest, fake_mxnet, python

SOURCES = ("LICENSE", "README.md", "pyproject.toml", "bundling", "configs", "prototxt", "train", "zoo")
NUMPY_IS_LEFT_ALONE = """if True:
    import types, numpy
    def names():
        return {name: id(one) for name, one in vars(numpy).items() if not isinstance(one, types.ModuleType)}
    before = names()
    import mxnet
    assert (mxnet.nd.ones(3) * 2).asnumpy().sum() == 6
    import zoo
    zoo.get_model("mlp")
    assert names() == before, names().keys() ^ before.keys()
    print(numpy.__version__)"""


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source():
    """A git repository with the files of the working tree."""
    Path("source").mkdir()
    run("cp", "-r", *(REPOSITORY / name for name in SOURCES), "source")
    shutil.copy(REPOSITORY / ".gitignore", "source")
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "a"],
    ):
        run("git", "-C", "source", *command)
    return Path("source").resolve()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("tool", "kind"), but_the_slowest([("pip", "git"), ("uv", "wheel"), ("pip", "editable")], "editable")
)
def test_it_installs_beside_the_users_numpy_and_trains_in_any_folder(tool, kind, source):
    run(sys.executable, "-m", "venv", "env")
    pip = [sys.executable, "-m", "uv", "pip"] if tool == "uv" else ["env/bin/pip"]
    where = ["--python", "env"] if tool == "uv" else []
    install = [*pip, "install", "--no-compile", *where]
    run(*install, "numpy")  # No pins, as for a user
    users_numpy = run("env/bin/python", "-c", "import numpy; print(numpy.__version__)")
    what = {"git": [f"git+{source.as_uri()}"], "editable": ["-e", source]}.get(kind)
    if not what:
        run(sys.executable, "-m", "build", "--outdir", "dist", source)  # From the sdist, to prove both
        what = Path("dist").glob("*.whl")
    run(*install, *what)
    run(*pip, "check", *where)
    assert run("env/bin/python", "-c", NUMPY_IS_LEFT_ALONE) == users_numpy
    assert {"LICENSE", "NOTICE"} < {path.name for path in Path("env").glob("lib/*/*/_zoo_mxnet/*")}

    run("env/bin/python", "-m", "train", "epochs=2", "run_dir=mlp")
    assert json.loads(Path("mlp/summary.json").read_text())["val_top1"] > 0.8
    Path("train.py").write_text("raise SystemExit('a script of the user')")
    run("env/bin/symbol-zoo-train", "model=shufflenet_v2", "data=mnist_sample", "max_steps=2", "run_dir=net")
    assert "branch16_2_conv3" in run("env/bin/symbol-zoo", "info", "net/checkpoints/last")


def test_a_plain_import_of_mxnet_works_and_numpy_keeps_its_names():
    result = python("-W", "error", "-c", NUMPY_IS_LEFT_ALONE)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("script", ["import mxnet as mx", "from zoo import mx"])
def test_an_mxnet_of_the_users_own_wins(script):
    env = fake_mxnet("__version__ = 'own'")
    assert python("-c", f"{script}; print(mx.__version__)", env=env).stdout == "own\n"


@pytest.mark.thorough
def test_mxnets_record_writer_works_with_this_numpy():
    script = """if True:
        import mxnet as mx, numpy as np
        header = mx.recordio.IRHeader(0, [1.5, 2], 7, 0)
        packed = mx.recordio.pack_img(header, np.full((4, 5, 3), 9, np.uint8), img_fmt=".png")
        header, image = mx.recordio.unpack_img(packed)
        print(header.label.tolist(), image.shape, image.max())"""
    assert python("-c", script).stdout == "[1.5, 2.0] (4, 5, 3) 9\n"
