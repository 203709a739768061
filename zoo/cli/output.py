"""Tables and sizes for people, and JSON for programs."""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import click


def echo_json(content: Any) -> None:
    click.echo(json.dumps(content, indent=2, default=str))


def echo_json_items(items: Iterable[Any]) -> None:
    """Print a JSON list while its items are still being made."""
    opening = "["
    for item in items:
        click.echo(f"{opening}\n  {json.dumps(item)}", nl=False)
        opening = ","
    click.echo("[]" if opening == "[" else "\n]")


def echo_table(rows: Sequence[Sequence[str]], alignment: str) -> None:
    """Print rows as aligned columns. ``alignment`` has < or > for each column."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = (
            cell + gap if side == "<" else gap + cell
            for cell, gap, side in zip(row, gaps, alignment, strict=True)
        )
        click.echo("  ".join(cells).rstrip())


def readable_size(size: float) -> str:
    for factor, unit in ((1e9, "GB"), (1e6, "MB")):
        if size >= factor:
            return f"{size / factor:,.1f} {unit}"
    return f"{size / 1e3:,.1f} kB"


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)
