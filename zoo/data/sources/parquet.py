"""Lists the images inside Parquet files, as the Hugging Face Hub stores them, a few rows at a time."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from zoo.card.class_names import listed, tidy
from zoo.data.sources.class_numbers import ClassList, check_highest
from zoo.data.sources.collector import Collector
from zoo.data.sources.columns import image_and_label_columns, image_in
from zoo.data.sources.listing import Found, Item
from zoo.errors import ZooError
from zoo.system import extras
from zoo.system.progress import progress

_ROWS_AT_A_TIME = 32
_BUFFER_BYTES = 1 << 20


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def holds_images(shard: Path) -> bool:
    """Say whether a file has bytes in it. One that lies in a folder of images may be just a table."""
    with _opened(shard) as file:
        return any("binary" in str(column.type) for column in file.schema_arrow)


def list_parquet(sets: Sequence[Sequence[Path]], collector: Collector, columns: str | None) -> Found:
    with _opened(sets[0][0]) as file:
        image, label = _columns_of(sets[0][0], file.schema_arrow.names, columns)
        names = _class_names(file, label)
    with progress("Reading Parquet", None, "rows") as advance:
        for number, shards in enumerate(sets):
            if number:
                collector.start_validation_set()
            for shard in shards:
                for row, cells in enumerate(_rows(shard, image, label, names)):
                    value = _by_name(cells[label], names) if collector.given else cells[label]
                    _add(collector, shard, row, cells[image], value)
                    advance(1)
    found = collector.found()
    if not names or collector.given:
        return found
    highest = max(number for label in set(found.labels.tolist()) for number in found.classes_of(label))
    check_highest(highest, ClassList(names, str(sets[0][0])))
    return found._replace(classes=names)


def _add(collector: Collector, shard: Path, row: int, cell: Any, label: Any) -> None:
    path = cell.get("path") if isinstance(cell, dict) else None
    name = f"{shard.name} row {row}" + (f" ({path})" if path else "")
    image = image_in(cell)
    if isinstance(image, bytes):
        collector.add_value(collector.listing.keep(name, image), label)
    elif isinstance(image, str):
        collector.add_value(Item(image, str(shard.parent / image)), label)
    else:
        collector.skip(name, "it has neither an image file's bytes nor its path")


def _rows(shard: Path, image: str, label: str, names: tuple[str, ...] | None) -> Iterator[dict[str, Any]]:
    with _opened(shard) as file:
        if not {image, label} <= set(file.schema_arrow.names) or _class_names(file, label) != names:
            raise ZooError(f"{shard} has other columns or classes than the first file. Pack it by itself.")
        for group in range(file.num_row_groups):  # Given all at once, pyarrow holds on to what it has read.
            for batch in file.iter_batches(_ROWS_AT_A_TIME, [group], [image, label], use_threads=False):
                yield from batch.to_pylist()


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    extras.require("parquet", f"Reading {shard.name}")
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(shard, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (OSError, pyarrow.ArrowException) as error:
        raise ZooError(
            f"{shard} is no whole Parquet file: {str(error).rstrip('.')}. Download or copy it again; "
            "a clone of a repository needs `git lfs pull`."
        ) from error


def _columns_of(shard: Path, titles: list[str], wanted: str | None) -> tuple[str, str]:
    if not wanted:
        return image_and_label_columns(titles, str(shard), "Pass --columns IMAGE,LABEL.")
    named = [name.strip() for name in wanted.split(",")]
    if len(named) != 2 or not set(named) <= set(titles):
        raise ZooError(f"--columns takes IMAGE,LABEL, not {wanted!r}. {shard} has {listed(titles, 12)}.")
    return named[0], named[1]


def _class_names(file: Any, label: str) -> tuple[str, ...] | None:
    """Read the names that Hugging Face's library has noted for the numbers in a column."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        feature = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"][label]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return tuple(map(tidy, feature["names"]))
    return None


def _by_name(label: Any, names: tuple[str, ...] | None) -> Any:
    if isinstance(label, list):
        return [_by_name(one, names) for one in label]
    return names[label] if names and isinstance(label, int) and 0 <= label < len(names) else label
