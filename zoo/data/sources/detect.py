"""Recognises what kind of source is to be packed, and has its reader list it."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from zoo.card.class_names import listed
from zoo.data.sources.folders import list_folders
from zoo.data.sources.idx import find_idx_images, labels_beside, list_idx
from zoo.data.sources.labels import LabelColumn
from zoo.data.sources.listing import Found, Listing
from zoo.data.sources.lists import list_metadata, list_table
from zoo.data.sources.metadata import metadata_files
from zoo.data.sources.options import SourceOptions
from zoo.data.sources.parquet import files_named_in, holds_images, is_parquet, list_parquet
from zoo.data.sources.shards import sets_among, shards_in
from zoo.data.sources.walk import IMAGE_ENDINGS, Walker, is_tar
from zoo.data.sources.webdataset import are_webdataset, is_archive, list_webdataset
from zoo.errors import ZooError
from zoo.system import extras
from zoo.system.storage import user_path


def read_sources(sources: Sequence[Path], listing: Listing) -> Found:
    """List one source of any kind, or the shards of one."""
    options = listing.options
    for source in sources:
        if not source.exists():
            raise ZooError(f"There is no {source}. Pass a folder, a tar archive, a list or an IDX file.")
    found = None if options.labels else _read_shards(sources, listing)
    if not found and len(sources) > 1:
        raise ZooError(
            f"Several sources must all be shards of Parquet or of a WebDataset, unlike {listed(sources, 3)}. "
            "Pass the folder that they are in, or pack them one by one."
        )
    found = found or _read_one(sources[0], listing)
    return found._replace(labels=found.labels.as_multi_label()) if options.multi_label else found


def files_behind(source: Path, options: SourceOptions, scratch: Path) -> Iterator[str]:
    """Give every file that the images and labels of a source come from, and its empty folders."""
    if source.is_dir():
        for entry in Walker(lambda *_: None, into_archives=False).walk(source):
            yield entry.file or str(source.joinpath(*entry.folder, "*"))
        yield from map(str, shards_in([source], is_archive))
        tables = metadata_files(source, options)
    else:
        tables = [source]
    for images in find_idx_images(source):
        yield from (str(images), str(labels_beside(images)))
    for shard in _parquet_shards([source]):
        yield str(shard)
        yield from files_named_in(shard, options)
    yield from map(str, tables)
    if any(map(_is_table, tables)):
        # Only the files matter here, so no label is refused for looking like several.
        options = replace(options, multi_label=bool(options.multi_label))
        with closing(Listing(scratch, LabelColumn(str(source), options))) as listing:
            read_sources([source], listing)
            yield from (listing[place].file for place in range(len(listing)))


def name_of(sources: Sequence[Path]) -> str:
    return str(sources[0]) + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")


def _is_table(source: Path) -> bool:
    """Say whether it is a file that names images which lie elsewhere."""
    container_tests = (is_parquet, is_archive, is_tar, find_idx_images)
    return source.is_file() and not any(test(source) for test in container_tests)


def _read_shards(sources: Sequence[Path], listing: Listing) -> Found | None:
    tables = _parquet_shards(sources)
    if tables:
        return list_parquet(sets_among(tables), listing)
    archives = shards_in(sources, is_archive)
    if are_webdataset(archives, sources[0].is_dir()):
        return list_webdataset(sets_among(archives), listing)
    return None


def _parquet_shards(sources: Sequence[Path]) -> list[Path]:
    tables = shards_in(sources, is_parquet)
    if tables and sources[0].is_dir() and not _is_data_set(sources[0], tables):
        return []
    return tables


def _is_data_set(folder: Path, tables: Sequence[Path]) -> bool:
    """Say whether a folder's Parquet files are its images, and no notes on images that lie beside them."""
    if extras.is_installed("parquet"):
        return holds_images(tables[0])
    entries = Walker(lambda *_: None, into_archives=False).walk(folder)
    return not any(entry.name.lower().endswith(IMAGE_ENDINGS) for entry in entries)


def _read_one(source: Path, listing: Listing) -> Found:
    options = listing.options
    idx_files = find_idx_images(source)
    if idx_files:
        return list_idx(idx_files, listing)
    if options.multi_label and options.labels:
        if not source.is_dir():
            raise ZooError(f"With --multi-label, --labels belongs to a folder. Unpack {source} first.")
        return list_table(user_path(options.labels), listing, source)
    if not source.is_dir() and not is_tar(source):
        if options.labels:
            raise ZooError(f"--labels belongs to a folder, and {source} is a list. Leave it out.")
        return list_table(source, listing, user_path(options.root) if options.root else None)
    tables = [] if options.labels else metadata_files(source, options)
    if tables and not options.root:
        return list_metadata(source, tables, listing)
    if options.root or (options.columns and not options.labels):
        raise ZooError(f"--root and --columns belong to a list, which {source} is not. Leave them out.")
    return list_folders(source, listing)
