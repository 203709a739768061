"""``metrics.jsonl``: one JSON object a line."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo.system.atomic import atomic_file


class History:
    def __init__(self, path: Path, resumed_step: int) -> None:
        """Keep the lines up to ``resumed_step``. Later ones are about to be written again."""
        self._path = path
        self.latest: dict[str, dict[str, Any]] = {}
        lines = path.read_bytes().splitlines() if path.exists() else []
        with atomic_file(path) as file:
            for line in lines:
                with suppress(ValueError, KeyError, TypeError):  # A kill can cut the last line short.
                    if (record := json.loads(line))["step"] <= resumed_step:
                        self.latest[record["split"]] = record
                        file.write(line + b"\n")

    def append(self, split: str, values: dict[str, Any]) -> None:
        """Add a line. A number that is not finite becomes null."""
        record = json.loads(json.dumps({"split": split, **values}), parse_constant=lambda _: None)
        self.latest[split] = record
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")
