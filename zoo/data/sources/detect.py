"""Recognises what kind of source is to be packed, and has its reader list it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from zoo.card.class_names import listed
from zoo.data.records.options import Options, PackReport
from zoo.data.sources.class_numbers import ClassList, read_class_list
from zoo.data.sources.collector import Collector
from zoo.data.sources.folders import list_folders
from zoo.data.sources.idx_files import find_idx_images, list_idx
from zoo.data.sources.listing import Found, Listing
from zoo.data.sources.lists import list_table
from zoo.data.sources.parquet import holds_images, is_parquet, list_parquet
from zoo.data.sources.shards import sets_among, shards_in
from zoo.data.sources.walk import IMAGE_ENDINGS, Walker, is_tar
from zoo.data.sources.webdataset import are_webdataset, is_archive, list_webdataset
from zoo.errors import ZooError
from zoo.system import extras
from zoo.system.storage import user_path


def read_sources(sources: Sequence[Path], listing: Listing, options: Options, report: PackReport) -> Found:
    """List one source of any kind, or the shards of one."""
    for source in sources:
        if not source.exists():
            raise ZooError(f"There is no {source}. Pass a folder, a tar archive, a list or an IDX file.")
    given = read_class_list(user_path(options.classes), options.encoding) if options.classes else None
    found = None
    if not options.labels:
        found = _read_shards(sources, Collector(listing, given, name_of(sources), report), options)
    if not found and len(sources) > 1:
        raise ZooError(
            f"Several sources must all be shards of Parquet or of a WebDataset, unlike {listed(sources, 3)}. "
            "Pass the folder that they are in, or pack them one by one."
        )
    found = found or _read_one(sources[0], listing, given, options, report)
    return found.as_multi_label() if options.multi_label else found


def name_of(sources: Sequence[Path]) -> str:
    return str(sources[0]) + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")


def is_table(source: Path) -> bool:
    """Say whether it is a file that names images which lie elsewhere."""
    return not (
        source.is_dir()
        or is_parquet(source)
        or is_archive(source)
        or is_tar(source)
        or find_idx_images(source)
    )


def _read_shards(sources: Sequence[Path], collector: Collector, options: Options) -> Found | None:
    is_folder = sources[0].is_dir()
    tables = shards_in(sources, is_parquet)
    if tables and (not is_folder or _is_data_set(sources[0], tables)):
        return list_parquet(sets_among(tables), collector, options.columns)
    archives = shards_in(sources, is_archive)
    if are_webdataset(archives, is_folder):
        return list_webdataset(sets_among(archives), collector)
    return None


def _is_data_set(folder: Path, tables: Sequence[Path]) -> bool:
    """Say whether a folder's Parquet files are its images, and no notes on images that lie beside them."""
    if extras.is_installed("parquet"):
        return holds_images(tables[0])
    entries = Walker(lambda *_: None, into_archives=False).walk(folder)
    return not any(entry.name.lower().endswith(IMAGE_ENDINGS) for entry in entries)


def _read_one(
    source: Path, listing: Listing, given: ClassList | None, options: Options, report: PackReport
) -> Found:
    if files := find_idx_images(source):
        return list_idx(files, listing, given, options)
    if options.multi_label and options.labels:
        if not source.is_dir():
            raise ZooError(f"With --multi-label, --labels belongs to a folder. Unpack {source} first.")
        return list_table(user_path(options.labels), listing, given, replace(options, root=source), report)
    if source.is_dir() or is_tar(source):
        if options.root or (options.columns and not options.labels):
            raise ZooError(f"--root and --columns belong to a list, which {source} is not. Leave them out.")
        return list_folders(source, listing, given, options, report)
    if options.labels:
        raise ZooError(f"--labels belongs to a folder, and {source} is a list with its own. Leave it out.")
    return list_table(source, listing, given, options, report)
