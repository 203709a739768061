"""Spells one image's label in one way, whether it came as text, as JSON or as a script's value."""

import ast
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from zoo.card.class_names import tidy
from zoo.card.pixels import as_array, is_array

# One name or number as text, which is "" if there is none; a list of them; or, since such lists can be
# thousands long, a list of nothing but -1, 0 and 1 as signed bytes
Cell = str | tuple[str, ...] | bytes

_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]*)?([eE][-+]?[0-9]+)?")
_UNSIGNED = re.compile(r"\+?[0-9]{1,18}(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?")
_FLAGS = {"1": 1, "0": 0, "-1": -1, "true": 1, "false": 0, "yes": 1, "no": 0, "x": 1, "": 0}
_FLAG_WORDS = ("yes", "no", "x", "")
_ROW_OF_FLAGS = re.compile(r"(-?[01](\.0*)?[,;| ]+){2,}-?[01](\.0*)?")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_NUMPY_SCALAR = re.compile(r"\bnp\.\w+\((.*?)\)(?=[,\])}])")


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def whole_number(text: str) -> int | None:
    """Read a whole number from 3, 3.000000, or NumPy's 3.0e+00."""
    if not _UNSIGNED.fullmatch(text):
        return None
    value = Decimal(text)
    return int(value) if value == int(value) and value < 1 << 63 else None


def flag_in(value: Any) -> int | None:
    """Read 1, 0 or -1 in any spelling that a column for one class may have. Anything else gives None."""
    if isinstance(value, str) and value in _FLAGS:
        return _FLAGS[value]
    text = _as_text(value).lower()
    if text in _FLAGS or not is_number(text):
        return _FLAGS.get(text)
    number = float(text.replace(",", "."))
    return int(number) if number in (-1, 0, 1) else None


def as_cell(value: Any, separator: str | None = None) -> Cell:
    """Spell a label. With a ``separator``, plain text is a list of names."""
    if isinstance(value, str):
        value = _parsed(value.strip(), separator)
    if isinstance(value, Mapping) and len(value) == 1:  # Label Studio writes {"choices": [...]}.
        (inner,) = value.values()
        value = inner if isinstance(inner, list) else value
    if is_array(value):
        value = as_array(value).tolist()
    if isinstance(value, list | tuple | set | frozenset):
        return _as_list(value)
    return _as_text(value)


def texts_in(cell: Cell) -> tuple[str, ...]:
    if isinstance(cell, bytes):
        return tuple(map(str, np.frombuffer(cell, np.int8).tolist()))
    return (cell,) if isinstance(cell, str) else cell


def _as_list(values: Collection[Any]) -> Cell:
    with suppress(TypeError):  # An item may have no hash.
        if {-1, 0, 1}.issuperset(values):
            return np.array(list(values), np.int8).tobytes()
    texts = tuple(map(_as_text, values))
    flags = {text: flag_in(text) for text in set(texts) if text.lower() not in _FLAG_WORDS}
    if all(flags.get(text) is not None for text in texts):
        return np.array([flags[text] for text in texts], np.int8).tobytes()
    return tuple(filter(None, texts))


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return tidy(value)
    if is_array(value):
        value = as_array(value).tolist()
    if value is None or str(value) in ("nan", "<NA>"):
        return ""
    if isinstance(value, Real) and float(value).is_integer():
        return str(int(float(value)))
    if isinstance(value, Real | Decimal):
        return str(value)
    return f"\0{value!r}"  # No name has that character.


def _parsed(text: str, separator: str | None) -> Any:
    """Read a list or a mapping out of text, as JSON, Python or NumPy prints it."""
    if text[:1] + text[-1:] in ("[]", "()", "{}"):
        text = _NUMPY_SCALAR.sub(r"\1", text)
        if text[0] == "[" and "," not in _QUOTED.sub("", text):  # NumPy leaves the commas out.
            text = _with_commas(text[1:-1])
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError):
                value = parse(text)
                if isinstance(value, list | tuple | set | dict):
                    return value
        if text[0] == "[":
            return [name.strip() for name in text[1:-1].split(",")]
    if _ROW_OF_FLAGS.fullmatch(text):
        return re.split("[,;| ]+", text)
    if separator and separator in text:
        return text.split(separator)
    return text


def _with_commas(inside: str) -> str:
    items = _QUOTED.findall(inside)
    if _QUOTED.sub("", inside).strip():
        words = inside.split()
        are_names = not is_number(words[0]) and words[0] not in ("True", "False")
        items = [inside] if are_names else words
    return f"[{','.join(items)}]"
