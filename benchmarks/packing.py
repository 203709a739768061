"""Packing with resize, beside im2rec with as many workers. Neither side's imports are timed."""

import io
import runpy
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PIL import Image

import zoo
from benchmarks.harness import Case, number_from
from benchmarks.inputs import Inputs
from zoo.data import Records, pack
from zoo.system.cores import usable_cores

_QUALITY = 95
_CAMERA_SIZE = (2048, 1536)


def cases(inputs: Inputs) -> list[Case]:
    jpegs, kind, scratch = inputs.jpegs, inputs.kind, inputs.scratch
    usual = _write_list(scratch / "usual", jpegs, 4000)
    large = _write_list(scratch / "large", [*map(_enlarged, jpegs[:50])], 600)
    return [
        Case(
            f"Packing {title} at a short side of {side}, {usable_cores()} workers",
            partial(_measure, "ours", listing, side),
            {"im2rec": partial(_measure, "im2rec", listing, side)},
        )
        for title, listing, side in (
            (kind, usual, 480),
            (kind, usual, 256),
            (f"3-megapixel {kind}", large, 480),
        )
    ]


def _enlarged(jpeg: bytes) -> bytes:
    file = io.BytesIO()
    Image.open(io.BytesIO(jpeg)).resize(_CAMERA_SIZE, Image.Resampling.BICUBIC).save(file, "JPEG", quality=92)
    return file.getvalue()


def _write_list(folder: Path, jpegs: list[bytes], rows: int) -> Path:
    folder.mkdir()
    for number, jpeg in enumerate(jpegs):
        (folder / f"{number}.jpg").write_bytes(jpeg)
    (folder / "set.lst").write_text("".join(f"{n}\t{n % 10}\t{n % len(jpegs)}.jpg\n" for n in range(rows)))
    return folder / "set.lst"


def _measure(side: str, listing: Path, short_side: int) -> float:
    seconds = number_from(["-m", "benchmarks.packing", side, listing, short_side])
    count = len(Records(listing.with_suffix(".rec")))
    for path in set(listing.parent.glob("set.*")) - {listing}:
        path.unlink()
    return count / seconds


def _seconds(side: str, listing: Path, short_side: int) -> float:
    work: Callable[[], object]
    if side == "ours":
        work = partial(pack, listing, listing.with_suffix(""), resize=short_side, workers=usable_cores())
    else:
        import cv2  # noqa: F401

        options = ["--resize", short_side, "--quality", _QUALITY, "--num-thread", usable_cores()]
        sys.argv[1:] = map(str, [listing, listing.parent, *options])
        script = Path(zoo.mx.libinfo.__file__).parent / "tools/im2rec.py"
        work = partial(runpy.run_path, str(script), run_name="__main__")
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(_seconds(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])))
