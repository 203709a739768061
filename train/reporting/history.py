"""``metrics.jsonl``: one JSON object a line."""

import json
import math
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

    def append(self, split: str, values: dict[str, float]) -> None:
        record = {"split": split, **{key: one if math.isfinite(one) else None for key, one in values.items()}}
        self.latest[split] = record
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")
