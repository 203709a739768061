"""``python -m zoo``"""

import atexit
import gc
import io
import logging
import sys

import click

from zoo.cli import (
    audit,
    benchmark,
    catalog,
    convert,
    doctor,
    evaluate,
    inspect,
    models,
    pack,
    predict,
    push,
    runs,
)
from zoo.data.decode.pillow_images import silence_pillows_size_warning
from zoo.errors import ZooError, out_of_memory
from zoo.runtime import quick_start
from zoo.system.child import exit_code_of
from zoo.system.progress import Bar


@click.group(
    commands=[
        catalog.list_command,
        catalog.download,
        predict.predict,
        evaluate.evaluate,
        audit.audit,
        runs.runs,
        models.info,
        models.prototxt,
        convert.convert,
        push.push,
        pack.pack,
        inspect.inspect,
        benchmark.benchmark,
        doctor.doctor,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="symbol-zoo", prog_name="Symbol Zoo")
def commands() -> None:
    """Work with models and data. To train, run `python -m train`."""


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        kind = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        Bar.write(kind + record.getMessage(), sys.stderr)


def _skip_last_collection() -> None:
    """Skip the garbage collection at exit, which would take a fifth of a short command."""
    if "triton" not in sys.modules:  # PyTorch's compiler would list what is left of it as leaked.
        gc.freeze()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # File and class names may be beyond its encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    quick_start.enable()
    atexit.register(_skip_last_collection)
    silence_pillows_size_warning()
    logging.basicConfig(handlers=[_AboveProgressBars()])
    logging.getLogger("zoo").setLevel(logging.INFO)
    try:
        with out_of_memory("Lower --batch-size, --workers or the size of the images."):
            commands()
    except ZooError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(exit_code_of(error))
