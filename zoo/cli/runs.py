"""``python -m zoo runs``"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from zoo.card.class_names import listed
from zoo.cli.options import json_option
from zoo.cli.output import echo_json, echo_table
from zoo.diagnostics.runs import RunRecord, differing_keys, find_runs
from zoo.errors import ZooError
from zoo.system.outputs import USUAL_RUNS

_SETTINGS_SHOWN, _LONGEST_VALUE = 6, 28
_TITLES = {"top1": "top-1", "map": "mAP"}


@click.command()
@click.argument("folders", nargs=-1, type=click.Path(path_type=Path), metavar="[FOLDER]...")
@json_option
def runs(folders: tuple[Path, ...], as_json: bool) -> None:
    """Compare the training runs below a folder, by default runs/."""
    folders = folders or (Path(USUAL_RUNS),)
    found = find_runs(folders)
    if not found:
        raise ZooError(f"There are no runs in {listed(folders)}. Pass the folder that holds their run_dir.")
    if not as_json:
        echo_runs(found, folders[0] if len(folders) == 1 else None)
        return
    keys = differing_keys(found)
    rows = [
        asdict(run) | {"settings": {key: run.settings[key] for key in keys if key in run.settings}}
        for run in found
    ]
    echo_json(rows)


def echo_runs(found: Sequence[RunRecord], top: Path | None) -> None:
    """Print the settings that differ and the results, with the runs named from ``top``."""
    keys, scores = differing_keys(found), {run.score for run in found if run.best is not None}
    shown, score = keys[:_SETTINGS_SHOWN], " or ".join(_TITLES[one] for one in sorted(scores or {"top1"}))
    best = max((run.best or 0 for run in found), default=0) if len(scores) == 1 and len(found) > 1 else None
    names = [str(run.folder.relative_to(top) if top and run.folder != top else run.folder) for run in found]
    rows = [
        (
            name,
            *(_spelled(run.settings[key]) if key in run.settings else "" for key in shown),
            run.state,
            _number(run.epoch, ""),
            ("* " if best and run.best == best else "") + _number(run.best, ".2%"),
            _number(run.last, ".2%"),
            _number(run.val_loss, ".4f"),
            _number(run.samples_per_second, ",.0f"),
        )
        for name, run in zip(names, found, strict=True)
    ]
    header = ("run", *shown, "state", "epoch", f"best {score}", "last", "val loss", "samples/s")
    echo_table([header, *rows], "<" * (len(shown) + 2) + ">>>>>")
    if len(keys) > len(shown):
        click.echo(f"These differ too, and --json has them: {listed(keys[len(shown) :], 12)}.")
    for name, run in zip(names, found, strict=True):
        if run.state == "failed":
            click.echo(f"Run {name} failed: {str(run.error).splitlines()[0]}")


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _spelled(value: Any) -> str:
    """Spell a value as on the command line. Of a long path, the end says most."""
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
    return text if len(text) <= _LONGEST_VALUE else f"...{text[3 - _LONGEST_VALUE :]}"
