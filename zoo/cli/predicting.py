"""``python -m zoo predict``"""

import logging
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from zoo.cli.options import device_option, json_option, model_options, open_trained, sheet_option
from zoo.cli.output import echo_json_items, echo_table
from zoo.data.intake import picture_of
from zoo.errors import ZooError
from zoo.model import forward_of
from zoo.scoring import sheet
from zoo.scoring.prediction import Prediction, classify
from zoo.system.text import counted

log = logging.getLogger(__name__)


@click.command()
@model_options
@click.argument(
    "images", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False), metavar="IMAGE..."
)
@click.option("-k", "--top-k", default=5, show_default=True, type=click.IntRange(1), help="Classes to show.")
@device_option
@sheet_option
@json_option
def predict(
    images: tuple[Path, ...], top_k: int, device: str, sheet_path: Path | None, as_json: bool, **source: Any
) -> None:
    """Classify image files, and the images in folders. Exits with 1 if any cannot be read."""
    if missing := [path for path in images if not path.exists()]:
        raise ZooError(f"There is no {missing[0]}. Pass image files or folders.")
    model, failures, tiles = open_trained(source).to(device), list[str](), list[sheet.Tile]()

    def skip(problem: str) -> None:
        failures.append(problem)
        log.warning(problem)

    def results() -> Iterator[tuple[str, list[Prediction]]]:
        for path, predictions in classify(forward_of(model), model.card, images, top_k, skip):
            if sheet_path and len(tiles) < sheet.MAX_TILES:
                caption = f"{predictions[0].probability:.0%} {predictions[0].label}", Path(path).name
                tiles.append(sheet.tile(picture_of(path, model.preprocess.window), *caption))
            yield str(path), predictions

    if as_json:
        echo_json_items({"path": path, "predictions": [*map(asdict, best)]} for path, best in results())
    else:
        for path, best in results():
            click.echo(path)
            echo_table([("", f"{one.probability:6.1%}", one.label) for one in best], "<><")
    if sheet_path and tiles:
        sheet.write_sheet(sheet_path, tiles)
        click.echo(f"Drew {counted(len(tiles), 'image')} on {sheet_path}.", err=as_json)
    sys.exit(f"Error: {counted(len(failures), 'file')} could not be read." if failures else 0)
