"""Lists the images inside Parquet files, as the Hugging Face Hub stores them, a few rows at a time."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from zoo.card.class_names import tidy
from zoo.data.sources.columns import Columns, choose_columns, image_in
from zoo.data.sources.listing import Found, Item, Labelled, Listing
from zoo.data.sources.options import SourceOptions
from zoo.errors import ZooError
from zoo.system import extras

_ROWS_AT_A_TIME = 32
_BUFFER_BYTES = 1 << 20


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def holds_images(shard: Path) -> bool:
    """Say whether a file has bytes in it. One that lies in a folder of images may be just a table."""
    with _opened(shard) as file:
        return any("binary" in str(column.type) for column in file.schema_arrow)


def list_parquet(sets: Sequence[Sequence[Path]], listing: Listing) -> Found:
    with _opened(sets[0][0]) as file:
        columns = _columns_of(file, sets[0][0], listing.options)
        names = listing.labels.titles = _class_names(file, columns.labels[0])
    listing.labels.name_columns(columns.classes)
    listing.groups.titles = columns.titles
    return listing.of_shards(sets, lambda shard: _images_in(shard, columns, names, listing))


def files_named_in(shard: Path, options: SourceOptions) -> Iterator[str]:
    """Give the paths in a file's column of images, without reading any images that it holds itself."""
    with _opened(shard) as file:
        title = _columns_of(file, shard, options).image
        for leaf in file.schema:
            if leaf.path in (title, f"{title}.path") and leaf.logical_type.type == "STRING":
                paths = map(image_in, file.read([leaf.path], use_threads=False).column(0).to_pylist())
                yield from (str(shard.parent / path) for path in paths if path)


def _images_in(
    shard: Path, columns: Columns, names: tuple[str, ...] | None, listing: Listing
) -> Iterator[Labelled]:
    group = listing.groups.title
    for number, row in enumerate(_rows(shard, columns, names, group)):
        cell, label = row[columns.image], columns.label_in(row)
        path = cell.get("path") if isinstance(cell, dict) else None
        name = f"{shard.name} row {number}" + (f" ({path})" if path else "")
        listing.groups.note(len(listing), row.get(group, path))
        image = image_in(cell)
        if isinstance(image, bytes):
            yield listing.keep(name, image), label
        elif isinstance(image, str):
            yield Item(image, str(shard.parent / image)), label
        else:
            listing.skip(name, "it has neither an image file's bytes nor its path")


def _rows(
    shard: Path, columns: Columns, names: tuple[str, ...] | None, group: str | None
) -> Iterator[dict[str, Any]]:
    """Give the cells with each row's image, label and group."""
    titles = [columns.image, *columns.labels]
    if group and group not in titles:
        titles.append(group)
    with _opened(shard) as file:
        if not set(titles) <= set(file.schema_arrow.names) or _class_names(file, titles[1]) != names:
            raise ZooError(f"{shard} has other columns or classes than the first file. Pack it by itself.")
        for part in range(file.num_row_groups):  # Given all at once, pyarrow holds on to what it has read.
            for batch in file.iter_batches(_ROWS_AT_A_TIME, [part], titles, use_threads=False):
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


def _columns_of(file: Any, shard: Path, options: SourceOptions) -> Columns:
    for batch in file.iter_batches(_ROWS_AT_A_TIME, use_threads=False):
        return choose_columns(batch.to_pylist(), str(shard), options)
    raise ZooError(f"{shard} has no rows. Leave it out.")


def _class_names(file: Any, label: str) -> tuple[str, ...] | None:
    """Read the names that Hugging Face's library has noted for the numbers in a column."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        feature = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"][label]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return tuple(map(tidy, feature["names"]))
    return None
