"""The page of ``evaluate`` and ``audit``. It is one file that holds its pictures, and needs no network."""

from pathlib import Path
from typing import Any

from zoo.errors import ZooError
from zoo.scoring.tables import check_output
from zoo.system.atomic import atomic_file
from zoo.system.storage import writing_to
from zoo.system.text import counted

_MARK = "Symbol Zoo report"


def check_report_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise ZooError(f"A report is a web page, so end the name {path} in .html.")
    check_output(path, _MARK)


def write_page(path: Path, template_name: str, contents: dict[str, Any]) -> None:
    """Fill in one of the templates beside this file."""
    import jinja2  # It would slow the start of every command.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["percent"] = lambda share: f"{100 * share:.1f}\N{NO-BREAK SPACE}%"
    environment.filters["thousands"] = lambda count: f"{count:,}"
    environment.filters["counted"] = counted
    page = environment.get_template(template_name).stream(contents, mark=_MARK)
    with writing_to(path), atomic_file(path) as file:
        page.dump(file, "utf-8", errors="backslashreplace")
