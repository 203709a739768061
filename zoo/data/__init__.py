"""Packs images into RecordIO files, and reads those and arrays as batches of uint8 images."""

from zoo.data.augment import Augment
from zoo.data.loader import Batch, Loader
from zoo.data.records import Records
from zoo.data.records.options import PackReport
from zoo.data.records.pack import pack

__all__ = ["Augment", "Batch", "Loader", "PackReport", "Records", "pack"]
