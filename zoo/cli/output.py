"""Tables and sizes for people, and JSON for programs."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import click

from zoo.system.text import aligned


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
    click.echo("\n".join(aligned(rows, alignment)))


def readable_size(size: float) -> str:
    for factor, unit in ((1e9, "GB"), (1e6, "MB")):
        if size >= factor:
            return f"{size / factor:,.1f} {unit}"
    return f"{size / 1e3:,.1f} kB"
