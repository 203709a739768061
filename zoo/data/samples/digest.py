"""A digest of a sequence of images, which does not depend on how they are divided among files."""

from collections.abc import Iterable
from dataclasses import dataclass

import xxhash

_MODULUS = (1 << 127) - 1
_BASE = 0x2545F4914F6CDD1D9E3779B97F4A7C15


def image_hash(content: bytes) -> int:
    return xxhash.xxh3_64_intdigest(content)


@dataclass
class ImagesDigest:
    """A polynomial whose coefficients are the images' hashes, so the digests of shards can be joined."""

    count: int = 0
    value: int = 0

    def add(self, content_hash: int) -> None:
        self.count += 1
        self.value = (self.value * _BASE + content_hash) % _MODULUS

    def extend(self, later: "ImagesDigest") -> None:
        self.count += later.count
        self.value = (self.value * pow(_BASE, later.count, _MODULUS) + later.value) % _MODULUS

    def __str__(self) -> str:
        return f"{self.count}:{self.value:032x}"

    @classmethod
    def of(cls, hashes: Iterable[int]) -> "ImagesDigest":
        digest = cls()
        for content_hash in hashes:
            digest.add(content_hash)
        return digest

    @classmethod
    def parse(cls, text: str) -> "ImagesDigest":
        """Read what ``str`` has written. Anything else raises a ValueError."""
        count, value = text.split(":")
        return cls(int(count), int(value, 16))
