"""The commands that list models and fetch their weights."""

from dataclasses import asdict
from typing import Any

import click

import zoo
from zoo.cli.options import json_option
from zoo.cli.output import echo_json, echo_table, readable_size
from zoo.importing.pretrained import published_weights
from zoo.importing.spec import ModelName, parse_download
from zoo.pretrained import catalog, hub
from zoo.pretrained.catalog import Weights


@click.command("list")
@click.argument("pattern", default="*")
@click.option("--pretrained", is_flag=True, help="Only those with published weights.")
@json_option
def list_command(pattern: str, pretrained: bool, as_json: bool) -> None:
    """List the models and their weights.

    PATTERN is a wildcard, such as 'resnet*' or 'gluoncv:*'.
    """
    names = zoo.list_models(pattern, pretrained=pretrained)
    if as_json:
        echo_json([{"name": name, "weights": weights_json(name)} for name in names])
        return
    if not names:
        raise zoo.ZooError(f"No model matches {pattern!r}. Wildcards work, as in 'resnet*' and 'gluoncv:*'.")
    echo_weights(names)
    if pattern == "*":
        click.echo(
            "`python -m zoo list 'gluoncv:*'` has GluonCV's classifiers; 'timm:*' and 'torchvision:*' theirs."
        )


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@json_option
def download(models: tuple[str, ...], as_json: bool) -> None:
    """Fetch and verify weights, and print their paths.

    MODEL is a NAME, a NAME.TAG or hf-hub:OWNER/REPO.
    """
    from zoo.pretrained.store import fetch  # Imported late: most commands need no HTTP stack.

    specs = [parse_download(name) for name in models]
    sources = [published_weights(spec) if isinstance(spec, ModelName) else spec for spec in specs]
    paths = {}
    for source in sources:
        if isinstance(source, Weights):
            paths[source.name] = fetch(source)
        else:
            paths[str(source)] = hub.download_repository(source.repo_id, source.revision)
    if as_json:
        echo_json([{"name": name, "path": str(path)} for name, path in paths.items()])
    else:
        click.echo("\n".join(map(str, paths.values())))


def weights_json(model: str) -> list[dict[str, Any]]:
    names = {"top1": "publisher_top1", "top5": "publisher_top5"}
    return [
        {names.get(key, key): value for key, value in asdict(one).items()}
        for one in catalog.published_for(model)
    ]


def echo_weights(models: list[str]) -> None:
    rows = [
        ("" if number else model, *_cells(weights))
        for model in models
        for number, weights in enumerate(catalog.published_for(model) or [None])
    ]
    echo_table(
        [("model", "weights", "publisher", "licence", "size", "input", "top-1", "top-5"), *rows], "<<<<>>>>"
    )
    click.echo("\nAccuracy is the publisher's figure, in percent. A model's first weights are its default.")


def _cells(weights: Weights | None) -> tuple[str, ...]:
    if weights is None:
        return ("-", *[""] * 6)
    scores = (f"{score:.2f}" if score else "" for score in (weights.top1, weights.top5))
    return (
        weights.tag,
        weights.publisher,
        weights.licence,
        readable_size(weights.bytes),
        str(weights.input_shape[1]),
        *scores,
    )
