"""Converts the listed images on threads, and writes them as one pack."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from zoo.data.decode.bit_depth import BrightnessStats
from zoo.data.decode.pictures import UndecodableError
from zoo.data.records.conversion import EncodedImage, ImageEncoder, mxnet_can_decode
from zoo.data.records.options import PackOptions, PackReport
from zoo.data.records.pack_files import PackFiles
from zoo.data.records.recordio import image_record
from zoo.data.samples.digest import ImagesDigest, image_hash
from zoo.data.samples.duplicates import Duplicates
from zoo.data.sources.labels import flags_of
from zoo.data.sources.listing import Found, Item, Listing, Positions
from zoo.errors import OutOfMemoryError, ZooError
from zoo.system.atomic import synced_file
from zoo.system.parallel import map_in_order
from zoo.system.private_paths import with_one_folder, without_folders
from zoo.system.progress import progress

log = logging.getLogger(__name__)

_ON_ONE_LINE = str.maketrans({"\n": "\\n", "\r": "\\r", "\t": "\\t"})


@dataclass
class Writer:
    listing: Listing
    found: Found
    encoder: ImageEncoder
    options: PackOptions
    report: PackReport
    # Only the cache's packs do, since nobody hands those on.
    keeps_paths: bool
    # By position, the group of each image that the split has kept together with others
    groups: dict[int, int]
    brightness: BrightnessStats = field(default_factory=BrightnessStats)
    _duplicates: Duplicates = field(default_factory=Duplicates)
    # Of the images that were stored with 8 bits, whatever they had
    reencoded: BrightnessStats = field(default_factory=BrightnessStats)
    _digests: dict[Path, ImagesDigest] = field(default_factory=dict)
    # The records of the current pack so far, and the places among them of each group's
    _records: int = 0
    _members: dict[int, list[int]] = field(default_factory=dict)
    _packs_written: int = 0
    _has_warned: bool = False

    def write(self, files: PackFiles, positions: Positions) -> Counter[int]:
        """Write one pack, and count its records of each label."""
        shards, name = files.records(self.options.shards), files.prefix.name
        self._records, self._members = 0, {}
        with (
            synced_file(files.sources) as sources,
            progress(f"Packing {name}", len(positions), "images") as advance,
        ):
            counts = [
                self._write_shard(path, share, sources, advance)
                for path, share in zip(shards, np.array_split(positions, len(shards)), strict=True)
            ]
        total = sum(counts, Counter[int]())
        if not total:
            raise ZooError(f"No image for {name} can be used, so nothing was written. Check the files.")
        if not all(counts):
            raise ZooError(f"The {total.total()} images of {name} leave a shard empty. Lower --shards.")
        self._packs_written += 1
        self.report.duplicates = self._duplicates.found(lambda position: self.listing[position].name)
        self._describe(files, shards, total.total())
        return total

    def _write_shard(
        self, path: Path, positions: Positions, sources: BinaryIO, advance: Callable[[int], None]
    ) -> Counter[int]:
        counts, offset = Counter[int](), 0
        digest = self._digests[path] = ImagesDigest()
        items = ((position, self.listing[position]) for position in map(int, positions))
        with (
            synced_file(path) as records,
            synced_file(path.with_suffix(".idx")) as index,
            closing(map_in_order(self._convert, items, self.options.workers, weigh=_bytes_in)) as results,
        ):
            for position, item, image in results:
                advance(1)
                if isinstance(image, str):
                    self.listing.skip(item.name, image)
                    continue
                key = item.key if self.found.has_own_keys and item.key is not None else position
                label = int(self.found.labels.numbers[position])
                index.write(b"%d\t%d\n" % (key, offset))
                offset += records.write(image_record(key, self._stored_labels(label, item), image.content))
                content_hash = image_hash(image.content)
                digest.add(content_hash)
                self._duplicates.add(
                    content_hash, self._packs_written > 0, self.found.labels.classes_of(label), position
                )
                self.brightness.add(image.peak)
                if image.is_reencoded:
                    self.reencoded.add(image.peak)
                sources.write(
                    f"{key}\t{self._shown(item.name).translate(_ON_ONE_LINE)}\n".encode(
                        errors="backslashreplace"
                    )
                )
                counts[label] += 1
                if position in self.groups:
                    self._members.setdefault(self.groups[position], []).append(self._records)
                self._records += 1
                self._warn_if_beyond_mxnet(item, image.content)
        return counts

    def _stored_labels(self, label: int, item: Item) -> Sequence[float]:
        """Give a record's labels: its class number and any others, or a 0 or 1 for each class."""
        labels = self.found.labels
        if labels.label_sets is None:
            return label, *item.more_labels
        return flags_of([labels.label_sets[label]], labels.width)[0].tolist()

    def _convert(self, entry: tuple[int, Item]) -> tuple[int, Item, EncodedImage | str]:
        """Add the converted image to an entry, or the reason why there is none."""
        try:
            return *entry, self.encoder(self.listing.read(entry[1]))
        except UndecodableError as error:
            return *entry, str(error)
        except MemoryError as error:
            remedy = "Allow" if self.encoder.short_side else "Pass --resize 480, or allow"
            raise OutOfMemoryError(
                f"{entry[1].name} is too large to convert. {remedy} more memory."
            ) from error

    def _warn_if_beyond_mxnet(self, item: Item, image: bytes) -> None:
        if not self._has_warned and not mxnet_can_decode(image):
            self._has_warned = True
            log.warning(
                f"MXNet's own readers cannot decode files like {item.name}. Without --original they can."
            )

    def _shown(self, text: str) -> str:
        return text if self.keeps_paths else without_folders(with_one_folder(text))

    def _describe(self, files: PackFiles, shards: list[Path], records: int) -> None:
        if self.found.labels.classes:
            with synced_file(files.classes) as file:
                file.write("".join(f"{name}\n" for name in self.found.labels.classes).encode())
        manifest = {
            "records": records,
            "bytes": {path.name: path.stat().st_size for path in shards},
            "digests": {path.name: str(self._digests[path]) for path in shards},
            "low_bit_depth": self.reencoded.low_bit_depth(),
            **asdict(self.encoder),
            "skipped": [list(map(self._shown, row)) for row in self.report.skipped],
            "duplicates": [list(map(self._shown, row)) for row in self.report.duplicates],
        }
        if self._members:
            manifest["groups"] = list(self._members.values())
        files.write_manifest(manifest, self.found.labels.task)


def _bytes_in(result: tuple[int, Item, EncodedImage | str]) -> int:
    return 0 if isinstance(result[2], str) else len(result[2].content)
