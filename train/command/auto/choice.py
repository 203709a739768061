"""What ``model=auto`` has chosen, and the ordinary job that this makes."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from train.command.models import build_model
from train.config import Config
from train.config.settings import AUTO
from train.plan.job import Job


@dataclass(frozen=True)
class Choice:
    """A model and the settings to train it with. run.json holds it, for a resumed run."""

    model: str
    # For the model's builder
    options: dict[str, Any] = field(default_factory=dict)
    # Keys of the config, and of its ``data`` group
    settings: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    # The lines of the table that ends the log
    table: list[str] = field(default_factory=list)


def job_for(choice: Choice, job: Job, config: Config) -> Job:
    """Fill the choice in wherever the user has set nothing."""
    changes = {key: value for key, value in choice.settings.items() if getattr(config, key) == AUTO}
    model = {"name": choice.model, **choice.options}
    changes |= {"model": model, "pretrained": True, "minutes": None, "max_latency_ms": None}
    chosen = replace(config, **changes)
    of_data = {key: value for key, value in choice.data.items() if getattr(job.data, key) is None}
    return replace(
        job,
        model=partial(build_model, chosen),
        data=replace(job.data, **of_data),
        settings=chosen,
        config=job.config | changes,
        search=asdict(choice),
    )
