"""Finds the tables in which a folder of images keeps its labels, as Hugging Face and Roboflow write them."""

import logging
import re
from itertools import islice
from pathlib import Path

from zoo.data.sources.columns import SAMPLE_ROWS, image_column, label_column
from zoo.data.sources.layout import role_of
from zoo.data.sources.options import SourceOptions
from zoo.data.sources.table import json_rows
from zoo.data.sources.walk import TABLES_OF_LABELS, subfolders
from zoo.errors import ZooError
from zoo.system.text import open_text

log = logging.getLogger(__name__)


def metadata_files(folder: Path, options: SourceOptions) -> list[Path]:
    """Find the folder's own table of labels, or else those of its training and validation sets."""
    own = _table_in(folder, options)
    if own:
        return [own]
    sets = [folder / name for name in sorted(subfolders(folder)) if role_of(name) in ("train", "val")]
    tables = {one: _table_in(one, options) for one in sets}
    found = [table for table in tables.values() if table]
    if found and len(found) < len(sets):
        bare = next(one for one, table in tables.items() if not table)
        raise ZooError(f"{found[0]} has labels, and {bare} has no such table. Pack them one by one.")
    return found


def _table_in(folder: Path, options: SourceOptions) -> Path | None:
    for path in filter(Path.is_file, (folder / name for name in TABLES_OF_LABELS)):
        titles = _titles(path, options.encoding)
        has_labels = options.columns or path.name == "_classes.csv" or label_column(titles) is not None
        if has_labels and image_column(titles) is not None:
            return path
        log.warning(f"{path} is not read: it has no columns file_name and label. --columns names others.")
    return None


def _titles(path: Path, encoding: str | None) -> list[str]:
    if path.suffix == ".jsonl":
        return [title for _, row in islice(json_rows(path, encoding), SAMPLE_ROWS) for title in row]
    with open_text(path, encoding) as file:
        return re.split("[,;\t]", "\t".join(filter(str.strip, islice(file, 3))))
