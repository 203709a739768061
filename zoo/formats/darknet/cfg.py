"""Reads a cfg as Darknet does: spaces vanish, the first of two equal keys wins, numbers end anywhere."""

import logging
import re
from dataclasses import dataclass, field

from zoo.card import CARD_KEY
from zoo.errors import ZooError
from zoo.formats import limits

log = logging.getLogger(__name__)

# The last line of some of the zoo's exports starts so.
CARD_COMMENT = f"# {CARD_KEY} "
_ALIASES = {
    "network": "net",
    "conv": "convolutional",
    "conn": "connected",
    "max": "maxpool",
    "avg": "avgpool",
    "soft": "softmax",
    "lrn": "normalization",
    "local_avg": "local_avgpool",
    "silence": "empty",
}
_INTEGER = re.compile(r"[+-]?\d{1,18}", re.ASCII)
_REAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)


@dataclass(frozen=True)
class Section:
    kind: str
    line: int
    options: dict[str, str] = field(default_factory=dict)
    # The keys that a converter has asked for
    read: set[str] = field(default_factory=set)

    def integer(self, key: str, default: int, least: int | None = None) -> int:
        value = int(self._number(key, _INTEGER) or default)
        if least is not None and not least <= value < 1 << 24:
            raise ZooError(f"{key} must be from {least} to {(1 << 24) - 1:,}, not {value}. Correct it.")
        return value

    def real(self, key: str, default: float) -> float:
        return float(self._number(key, _REAL) or default)

    def _number(self, key: str, pattern: re.Pattern[str]) -> str | None:
        self.read.add(key)
        return _leading(pattern, self.options[key], key) if key in self.options else None


def leading_integer(text: str, key: str) -> int:
    return int(_leading(_INTEGER, text, key))


def _leading(pattern: re.Pattern[str], text: str, key: str) -> str:
    if number := pattern.match(text):
        return number[0]
    raise ZooError(f"{key} has {text!r}, which Darknet would read as 0. Write a plain number.")


def is_cfg(text: str) -> bool:
    has_section = re.search(r"^[ \t]*\[[ \t]*\w+[ \t]*\]", text, re.MULTILINE)
    return bool(has_section) and "{" not in re.sub("[#;].*", "", text)


def parse_cfg(text: str, source: str) -> tuple[Section, list[Section]]:
    """Return the ``[net]`` section and the layers."""
    sections: list[Section] = []
    for number, raw in enumerate(text.split("\n"), 1):
        line = "".join(raw.split())
        if not line or line[0] in "#;":
            continue
        key, _, value = line.partition("=")
        if header := re.fullmatch(r"\[(.*?)\]([#;].*)?", line):
            sections.append(Section(_ALIASES.get(header[1], header[1]), number))
        elif not sections or line[0] == "[":
            raise ZooError(f"{source}, line {number}: expected a [section], not {raw[:40]!r}. Correct it.")
        elif value:
            sections[-1].options.setdefault(key, value)
        else:
            log.warning(f"{source}, line {number}: {raw[:40]!r} sets nothing, and Darknet skips it too.")
    limits.check_layer_count(len(sections), source)
    if len(sections) < 2 or sections[0].kind != "net":
        raise ZooError(f"{source} must start with [net] and go on with layers. Pass a Darknet cfg.")
    return sections[0], sections[1:]
