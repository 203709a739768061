"""``python -m benchmarks.scale``: time and memory at ImageNet's 1.28 million records, with tiny images.

With the argument ``shards``, it packs few and many shards of larger images instead.
"""

import io
import os
import re
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import simplejpeg

from benchmarks.harness import python
from zoo.data import Augment, Loader, Records, pack

_SIZES, _CLASSES, _BATCH = (128_000, 1_280_000), 1000, 256
_SHARD_COUNTS, _IMAGES_IN_A_SHARD = (4, 40), 500


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for size in _SIZES:
            folder = Path(scratch, str(size))
            _write_images(folder / "images", size)
            print(f"{size:,} records")
            for step in ("pack", "open", "epoch"):
                seconds, peak = python(
                    ["-m", "benchmarks.scale", step, folder], ZOO_HOME=f"{folder}/{step}"
                ).split()
                print(
                    f"  {step:6}{float(seconds):7.2f} s, peak memory {int(peak) * 1024 / 1e6:.0f} MB",
                    flush=True,
                )
            print(f"  The .idx has {(folder / 'set.idx').stat().st_size / 1e6:.1f} MB.")


def compare_shards() -> None:
    pixels = np.random.default_rng(0).integers(0, 256, (_IMAGES_IN_A_SHARD, 160, 160, 3), np.uint8)
    images = list(map(simplejpeg.encode_jpeg, pixels))
    for ending, write in {"parquet": _write_parquet, "tar": _write_tar, "tar.gz": _write_tar}.items():
        for count in _SHARD_COUNTS:
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch, "images")
                folder.mkdir()
                write(folder / f"train-000.{ending}", images)
                for number in range(1, count):
                    os.link(folder / f"train-000.{ending}", folder / f"train-{number:03d}.{ending}")
                peak = int(python(["-m", "benchmarks.scale", "pack", scratch]).split()[-1]) * 1024
                size = Path(scratch, "set.rec").stat().st_size
                print(
                    f"{count} shards of {ending}: {size / 1e6:.0f} MB packed, peak memory {peak / 1e6:.0f} MB"
                )


def _write_parquet(path: Path, images: list[bytes]) -> None:
    import pyarrow.parquet

    table = pyarrow.table({"image": images, "label": np.arange(len(images)) % 10})
    pyarrow.parquet.write_table(table, path, row_group_size=100)


def _write_tar(path: Path, images: list[bytes]) -> None:
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for number, image in enumerate(images):
            for ending, content in (("jpg", image), ("cls", b"%d" % (number % 10))):
                member = tarfile.TarInfo(f"{number}.{ending}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def _write_images(root: Path, count: int) -> None:
    """Hard links, to spare the disk."""
    for label in range(_CLASSES):
        folder = root / f"class{label}"
        folder.mkdir(parents=True)
        pixels = np.random.default_rng(label).integers(0, 256, (8, 8, 3), np.uint8)
        (folder / "0.jpg").write_bytes(simplejpeg.encode_jpeg(pixels))
        for number in range(1, count // _CLASSES):
            os.link(folder / "0.jpg", folder / f"{number}.jpg")


def _run_step(step: str, folder: Path) -> None:
    start = time.perf_counter()
    if step == "pack":
        pack(folder / "images", folder / "set")
    elif step == "open":
        Records(folder / "set")
    else:
        for _ in Loader(folder / "set", _BATCH, shuffle=True, augment=Augment()):
            pass
    print(
        time.perf_counter() - start, re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["shards"]:
        compare_shards()
    elif sys.argv[1:]:
        _run_step(sys.argv[1], Path(sys.argv[2]))
    else:
        main()
