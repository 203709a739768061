"""Fetches a file from the first mirror that has it whole, continuing what an earlier attempt left."""

import logging
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import requests

from zoo.errors import ZooError
from zoo.system.progress import progress

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 20
PAUSES_SECONDS: tuple[float, ...] = (1, 4)
_WORTH_RETRYING = (408, 425, 429, 500, 502, 503, 504)
_PARTIAL_CONTENT, _BAD_RANGE = 206, 416


class RejectedError(Exception):
    """Says why the bytes are not the wanted file. Asking the same server again would not help."""


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def download(
    urls: Sequence[str],
    partial: Path,
    install: Callable[[Path], None],
    max_bytes: int,
    headers: Mapping[str, str] | None = None,
) -> None:
    """Fetch a file from the first address that has it.

    The bytes collect in ``partial``. ``install`` checks them, and moves them or raises RejectedError. The
    caller holds a lock on ``partial``, which stays for a later call if the connection fails.
    """
    if is_switched_on("ZOO_OFFLINE"):
        raise ZooError(f"ZOO_OFFLINE is set, so {_shown(urls[0])} is not downloaded.")
    failures = []
    for url in urls:
        log.info(f"Downloading {_shown(url)}")
        failure = _try_mirror(url, partial, install, max_bytes, headers or {})
        if not failure:
            return
        failures.append(f"\n  {_shown(url)}: {failure}")
    raise ZooError(f"The download failed:{''.join(failures)}")


def _try_mirror(
    url: str, partial: Path, install: Callable[[Path], None], max_bytes: int, headers: Mapping[str, str]
) -> str | None:
    """Fetch from one address, and say why it failed, if it did.

    An attempt that gets further than all before it does not count against the retries.
    """
    pauses, furthest = iter(PAUSES_SECONDS), _size(partial)
    while True:
        was_continued = False
        try:
            was_continued = _fetch(url, partial, max_bytes, headers)
            install(partial)
        except RejectedError as error:
            partial.unlink(missing_ok=True)
            if not was_continued or next(pauses, None) is None:  # Else the older part may be at fault.
                return str(error)
        except requests.RequestException as error:
            pause = 0 if _size(partial) > furthest else next(pauses, None)
            furthest = max(furthest, _size(partial))
            if pause is None or not _may_pass(error):
                return _reason(error)
            log.info(f"Trying again after: {_reason(error)}")
            time.sleep(pause)
        else:
            partial.unlink(missing_ok=True)
            return None


def _fetch(url: str, partial: Path, max_bytes: int, headers: Mapping[str, str]) -> bool:
    """Fetch what the file lacks, and say whether it was continued rather than fetched whole."""
    done = _size(partial)
    wanted = {**headers, "Accept-Encoding": "identity"}
    if done:
        wanted["Range"] = f"bytes={done}-"
    with requests.get(url, headers=wanted, stream=True, timeout=_timeout()) as response:
        if done and response.status_code == _BAD_RANGE:  # There is nothing after what we have.
            return True
        response.raise_for_status()
        if "text/html" in response.headers.get("Content-Type", ""):
            raise RejectedError("it sent a web page, such as a proxy's or a sign-in form")
        if response.status_code != _PARTIAL_CONTENT:  # The server starts again from the beginning.
            done = 0
        _save(response, partial, done, max_bytes)
    return done > 0


def _save(response: requests.Response, partial: Path, done: int, max_bytes: int) -> None:
    length = response.headers.get("Content-Length", "")
    total = done + int(length) if length.isdecimal() else None
    with (
        partial.open("ab" if done else "wb") as file,
        progress("Downloading", total, "bytes", done) as advance,
    ):
        for chunk in response.iter_content(1 << 16):
            advance(file.write(chunk))
            if file.tell() > max_bytes:
                raise RejectedError(f"it sent more than {max_bytes:,} bytes")
        file.flush()
        os.fsync(file.fileno())


def _timeout() -> float:
    text = os.environ.get("ZOO_TIMEOUT") or str(_TIMEOUT_SECONDS)
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", text) or not float(text):
        raise ZooError(f"ZOO_TIMEOUT must be a number of seconds above 0, not {text!r}.")
    return float(text)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _shown(url: str) -> str:
    """Give an address without a mirror's password."""
    return re.sub(r"//[^/]*@", "//", url)


def _may_pass(error: requests.RequestException) -> bool:
    if error.response is not None:
        return error.response.status_code in _WORTH_RETRYING
    return not isinstance(error, requests.exceptions.SSLError | ValueError)


def _reason(error: requests.RequestException) -> str:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"HTTP status {error.response.status_code}"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the connection broke off"
    if isinstance(error, requests.exceptions.SSLError):
        return "no trusted TLS connection"
    if isinstance(error, requests.Timeout) or "timed out" in str(error):
        return f"no answer for {_timeout():g} s"
    if isinstance(error, requests.ConnectionError):
        return "no connection"
    return str(error)
