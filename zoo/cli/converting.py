"""``python -m zoo convert``"""

import re
from pathlib import Path
from typing import Any

import click

import zoo
from zoo.card import image_shape
from zoo.cli.options import json_option, model_options
from zoo.cli.output import echo_json
from zoo.diagnostics import conversion
from zoo.formats.imported import Request
from zoo.importing.resolver import is_onnx
from zoo.importing.trained import has_random_weights
from zoo.model.folder import FILES, holds_model
from zoo.system.partials import claimed
from zoo.system.storage import user_path, writing_to


@click.command()
@model_options
@click.option(
    "-o",
    "target",
    required=True,
    type=click.Path(path_type=Path),
    help="A folder, or a .onnx, .pt or .pt2 file.",
)
@click.option("--preprocess", is_flag=True, help="Make an ONNX graph take uint8 NHWC RGB images.")
@click.option("--force", is_flag=True, help="Replace what is already there.")
@json_option
def convert(target: Path, preprocess: bool, force: bool, as_json: bool, **source: Any) -> None:
    """Write a saved model, an ONNX file or a PyTorch file.

    It runs both sides, and writes nothing if they differ.
    """
    target, path = user_path(target), user_path(source["definition"])
    _check_free(target, force)
    model = zoo.import_model(**source)
    request = Request(input_shape=image_shape(model.input_shape), output=source["output"])
    source_error = conversion.check_onnx_source(path, request) if is_onnx(path) else None
    with writing_to(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with claimed(target):
            _check_free(target, force)  # Another process may have been quicker.
            runner, error = conversion.convert(model, target, preprocess)
    if as_json:
        figures = {"relative_error": error, "source_relative_error": source_error}
        echo_json({"target": str(target), **figures, "parameters": model.num_parameters})
        return
    if source_error is not None:
        click.echo(f"The import agrees with onnxruntime within {source_error:.1e}.")
    result = f"{runner} agrees with MXNet" if conversion.is_file_target(target) else "it reads back"
    is_random = has_random_weights(source["definition"], source["weights"])
    note = " No weights were given, so they are random." if is_random else ""
    click.echo(f"Wrote {model} to {target}; {result} within {error:.1e}.{note}")


def _check_free(target: Path, force: bool) -> None:
    is_file = conversion.is_file_target(target)
    if not is_file and not target.is_dir() and re.fullmatch(r"\.[a-z]+\d?", target.suffix.lower()):
        raise zoo.ZooError(
            f"convert writes no {target.suffix} file. End the name in .onnx, .pt or .pt2, or name a folder."
        )
    if blocker := next((parent for parent in target.parents if parent.is_file()), None):
        raise zoo.ZooError(f"{blocker} is a file, so nothing can be written inside it. Choose another place.")
    if target.exists() and target.is_dir() == is_file:
        raise zoo.ZooError(f"{target} is a {'folder' if is_file else 'file'}. Choose another name.")
    files = [target] if is_file else [target / name for name in FILES]
    if not force and (holds_model(target) or any(path.exists() for path in files)):
        raise zoo.ZooError(f"{target} holds a model. Choose another name, or pass --force to replace it.")
