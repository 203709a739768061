"""The few facts of a JPEG's header that decide how it is decoded."""

from collections.abc import Iterator

_BASELINE_FRAME, _START_OF_SCAN, _APP1 = 0xC0, 0xDA, 0xE1
_HEIGHT_IN_FRAME = 5


def may_have_exif(jpeg: bytes) -> bool:
    """Say whether a JPEG may have EXIF data. One whose header is out of order may."""
    for marker, _ in _segments(jpeg):
        if marker in (_APP1, _START_OF_SCAN):
            return marker == _APP1
    return True


def with_height(jpeg: bytes, rows: int) -> bytes:
    """Make a file that claims to have only its first ``rows``. Any but a baseline JPEG stays as it is."""
    for marker, start in _segments(jpeg):
        if marker == _BASELINE_FRAME:
            at = start + _HEIGHT_IN_FRAME
            return b"".join((jpeg[:at], rows.to_bytes(2, "big"), memoryview(jpeg)[at + 2 :]))
    return jpeg


def _segments(jpeg: bytes) -> Iterator[tuple[int, int]]:
    """Give each marker with its offset, up to the first scan."""
    start, marker = 2, 0
    while marker != _START_OF_SCAN and start + 4 <= len(jpeg) and jpeg[start] == 0xFF:
        marker = jpeg[start + 1]
        if not _BASELINE_FRAME <= marker < 0xFF or 0xD0 <= marker < _START_OF_SCAN:  # These have no length.
            return
        yield marker, start
        start += 2 + (jpeg[start + 2] << 8 | jpeg[start + 3])
