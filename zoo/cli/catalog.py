"""The commands that list models and fetch their weights."""

from collections.abc import Callable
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

# A model, with one set of its weights or with none
_Row = tuple[str, Weights | None]
# Each gives the best row the lowest number.
_ORDERS: dict[str, Callable[[Weights], float]] = {
    "top1": lambda weights: -(weights.top1 or 0),
    "top5": lambda weights: -(weights.top5 or 0),
    "size": lambda weights: weights.bytes,
    "params": lambda weights: weights.parameters,
    "macs": lambda weights: weights.macs,
}
_AMOUNT = click.FloatRange(0)


@click.command("list")
@click.argument("pattern", default="*")
@click.option("--pretrained", is_flag=True, help="List only models with pretrained weights.")
@click.option("--sort", type=click.Choice([*_ORDERS]), help="List the most accurate, or the smallest, first.")
@click.option(
    "--min-top1", type=click.FloatRange(0, 100), metavar="PERCENT", help="The lowest top-1 accuracy to list."
)
@click.option("--max-size", type=_AMOUNT, metavar="MB", help="The largest download to list.")
@click.option(
    "--max-params", type=_AMOUNT, metavar="MILLIONS", help="The most parameters that a model may have."
)
@click.option(
    "--max-macs", type=_AMOUNT, metavar="BILLIONS", help="The most multiply-accumulates (MACs) for one image."
)
@json_option
def list_command(
    pattern: str, pretrained: bool, sort: str | None, as_json: bool, **limits: float | None
) -> None:
    """List the models and their weights.

    PATTERN is a wildcard, such as 'resnet*' or 'gluoncv:*'.
    """
    rows = _rows(zoo.list_models(pattern, pretrained=pretrained))
    if not rows and not as_json:
        raise zoo.ZooError(f"No model matches {pattern!r}. Wildcards work, as in 'resnet*' and 'gluoncv:*'.")
    if sort or any(limit is not None for limit in limits.values()):
        if not as_json and not any(weights for _, weights in rows):
            raise zoo.ZooError(
                f"The catalog has no figures for {pattern!r}, so it cannot sort or limit those models. "
                "Leave those options out, or measure the models with `python -m zoo benchmark`."
            )
        chosen = [weights for _, weights in rows if weights and _is_within(weights, **limits)]
        if sort:
            chosen.sort(key=_ORDERS[sort])
        rows = [(weights.model, weights) for weights in chosen]
    if as_json:
        echo_json(_as_json(rows))
    elif not rows:
        raise zoo.ZooError(
            f"The catalog has no weights for {pattern!r} within these limits. Loosen one, or leave it out."
        )
    else:
        _echo_rows(rows)
    if pattern == "*" and not as_json:
        click.echo(
            "`python -m zoo list 'gluoncv:*'` has GluonCV's classifiers; 'timm:*' and 'torchvision:*' theirs."
        )


def _is_within(
    weights: Weights,
    min_top1: float | None,
    max_size: float | None,
    max_params: float | None,
    max_macs: float | None,
) -> bool:
    if min_top1 and (weights.top1 or 0) < min_top1:
        return False
    costs = (
        (weights.bytes / 1e6, max_size),
        (weights.parameters / 1e6, max_params),
        (weights.macs / 1e9, max_macs),
    )
    return all(most is None or cost <= most for cost, most in costs)


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@json_option
def download(models: tuple[str, ...], as_json: bool) -> None:
    """Download and verify pretrained weights, and print their paths.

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
            saved_model = hub.download_saved_model(source.repo_id, source.revision)
            paths[str(source)] = saved_model or hub.download_repository(source.repo_id, source.revision)
    if as_json:
        echo_json([{"name": name, "path": str(path)} for name, path in paths.items()])
    else:
        click.echo("\n".join(map(str, paths.values())))


def weights_json(model: str) -> list[dict[str, Any]]:
    return _as_json(_rows([model]))[0]["weights"]


def echo_weights(model: str) -> None:
    _echo_rows(_rows([model]))


def _rows(models: list[str]) -> list[_Row]:
    rows: list[_Row] = []
    for model in models:
        rows += [(model, weights) for weights in catalog.published_for(model)] or [(model, None)]
    return rows


def _as_json(rows: list[_Row]) -> list[dict[str, Any]]:
    """Give an entry for each model, in the order of its first row."""
    names = {"top1": "publisher_top1", "top5": "publisher_top5"}
    by_model: dict[str, list[dict[str, Any]]] = {model: [] for model, _ in rows}
    for model, weights in rows:
        if weights:
            by_model[model].append({names.get(key, key): value for key, value in asdict(weights).items()})
    return [{"name": model, "weights": entries} for model, entries in by_model.items()]


def _echo_rows(rows: list[_Row]) -> None:
    titles = "model", "weights", "publisher", "licence", "size", "input", "params", "GMACs", "top-1", "top-5"
    echo_table([titles, *((model, *_cells(weights)) for model, weights in rows)], "<<<<>>>>>>")
    click.echo(
        "\nAccuracy is the publisher's figure, in percent. Other weights than a model's default are in"
    )
    click.echo("brackets: write MODEL.WEIGHTS for those.")
    if any(weights and not weights.classes for _, weights in rows):
        click.echo("* These weights have no classifier. The figure is that of a linear probe.")


def _cells(weights: Weights | None) -> tuple[str, ...]:
    if weights is None:
        return ("-", *[""] * 8)
    mark = "" if weights.classes else "*"
    is_default = weights is catalog.find(weights.model)
    return (
        weights.tag if is_default else f"({weights.tag})",
        weights.publisher,
        weights.licence,
        readable_size(weights.bytes),
        str(weights.input_shape[1]),
        f"{weights.parameters / 1e6:.1f} M",
        f"{weights.macs / 1e9:.2f}",
        *(f"{mark}{score:.2f}" if score else "" for score in (weights.top1, weights.top5)),
    )
