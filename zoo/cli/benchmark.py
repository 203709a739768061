"""``python -m zoo benchmark``"""

import math
from typing import Any

import click
import yaml

import zoo
from zoo.cli.options import json_option, model_options
from zoo.cli.output import echo_json, echo_table, readable_size
from zoo.diagnostics import benchmark as measuring
from zoo.system.memory import GB


def _builder_options(_context: Any, _option: Any, pairs: tuple[str, ...]) -> dict[str, Any]:
    try:
        return {key: yaml.safe_load(value) for key, value in (pair.split("=", 1) for pair in pairs)}
    except (ValueError, yaml.YAMLError):
        raise click.BadParameter("expected KEY=VALUE, as in --option prelu=true") from None


def _amount(_context: Any, _option: Any, value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise click.BadParameter(f"expected a number of at least 0, not {value}")
    return value


@click.command()
@click.option("--batch-size", default=16, show_default=True, type=click.IntRange(1))
@click.option("--gpu", type=click.IntRange(0), metavar="ID", help="Measure on this GPU, not the CPU.")
@click.option("--precision", type=click.Choice(["float32", "float16"]), default="float32")
@click.option(
    "--memory-limit",
    type=float,
    callback=_amount,
    metavar="GB",
    help="For the largest batch; 0 skips that.  [default: 2 on the CPU, 90 % of a GPU]",
)
@click.option("--seconds", default=3.0, show_default=True, callback=_amount, help="For each speed.")
@click.option(
    "--option",
    "options",
    multiple=True,
    callback=_builder_options,
    metavar="KEY=VALUE",
    help="For the builder.",
)
@model_options
@json_option
def benchmark(
    batch_size: int,
    gpu: int | None,
    precision: str,
    memory_limit: float | None,
    seconds: float,
    options: dict[str, Any],
    as_json: bool,
    **source: Any,
) -> None:
    """Measure a model's speed, memory and largest batch."""
    if options:
        if source["weights"] or source["output"]:
            raise click.UsageError("--option builds a new model. Leave out --weights and --output-layer.")
        sizes = {key: source[key] for key in ("input_shape", "num_classes")}
        model = zoo.get_model(source["definition"], **sizes | options)
    else:
        model = zoo.import_model(**source)
    limit = memory_limit and memory_limit * GB
    report = measuring.benchmark(model, batch_size, gpu, precision, limit, max(seconds, 1e-9))
    if as_json:
        echo_json(report)
    else:
        _describe(report)


def _describe(report: dict[str, Any]) -> None:
    device, shape = report["device"], "x".join(map(str, report["input_shape"]))
    options = "".join(f" {key}={value}" for key, value in report["options"].items())
    cores = f", {device['cores']} cores" if "cores" in device else ""
    click.echo(f"{report['model']}{options}, {shape}, {report['precision']}")
    click.echo(f"on {device['name']}{cores}, with MXNet {device['mxnet']}\n")
    rows = [("", "batch", "images/s", "peak memory")]
    for mode in ("training", "inference"):
        speed, peak = report[mode]["samples_per_second"], report[mode]["peak_bytes"]
        rows.append((mode, f"{report['batch_size']:,}", f"{speed:,.1f}", readable_size(peak)))
    echo_table(rows, "<>>>")
    largest = report["largest_batch"]
    if largest is not None:
        size = {0: "none", measuring.MOST_SAMPLES: f"{largest:,} or more"}.get(largest, f"{largest:,}")
        click.echo(f"\nLargest training batch within {readable_size(report['memory_limit_bytes'])}: {size}")
