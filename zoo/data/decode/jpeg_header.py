"""Edits a JPEG's header, so that only its top is decoded."""

_BASELINE_FRAME, _START_OF_SCAN = 0xC0, 0xDA
_HEIGHT_IN_FRAME = 5


def with_height(jpeg: bytes, rows: int) -> bytes:
    """Make a file that claims to have only its first ``rows``. Any but a baseline JPEG stays as it is."""
    start = 2
    while start + 4 <= len(jpeg) and jpeg[start] == 0xFF:
        marker = jpeg[start + 1]
        if marker == _BASELINE_FRAME:
            at = start + _HEIGHT_IN_FRAME
            return b"".join((jpeg[:at], rows.to_bytes(2, "big"), memoryview(jpeg)[at + 2 :]))
        # The scan ends the header, and the others have no length.
        if not _BASELINE_FRAME < marker < 0xFF or 0xD0 <= marker <= _START_OF_SCAN:
            break
        start += 2 + (jpeg[start + 2] << 8 | jpeg[start + 3])
    return jpeg
