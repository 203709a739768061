"""NVIDIA DALI's CPU pipeline with the same records and augmentation. Prints samples per second."""

import sys
import time
from pathlib import Path
from typing import Any

from nvidia.dali import fn, pipeline_def


def _crops(records: Path) -> Any:
    jpegs, labels = fn.readers.mxnet(
        path=str(records), index_path=str(records.with_suffix(".idx")), random_shuffle=True
    )
    crops = fn.decoders.image_random_crop(
        jpegs, device="cpu", random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3]
    )
    return fn.flip(fn.resize(crops, size=[224, 224]), horizontal=fn.random.coin_flip()), labels


def main(records: str, batch_size: int, steps: int, threads: int) -> float:
    """Time the second pass over the records."""
    pipeline = pipeline_def(_crops)(Path(records), batch_size=batch_size, num_threads=threads, device_id=None)
    for _ in range(2):
        start = time.perf_counter()
        for _ in range(steps):
            pipeline.run()[0].as_array()
    return batch_size * steps / (time.perf_counter() - start)


if __name__ == "__main__":
    print(main(sys.argv[1], *map(int, sys.argv[2:])))
