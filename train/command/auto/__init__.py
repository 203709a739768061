"""``model=auto``: turns a job into an ordinary one, for the pretrained model that suits its data best."""

from typing import Any

from train.command.auto.choice import Choice, job_for
from train.command.auto.search import best_job
from train.config import Config
from train.config.settings import AUTO
from train.launch.membership import is_in_cluster
from train.plan.job import Job
from train.plan.stopped_run import refuse_to_overwrite
from zoo.errors import ZooError
from zoo.system.outputs import RUN_FILE, RUN_VERSION
from zoo.system.storage import read_versioned_json, user_path

_LIMITS = ("minutes", "max_latency_ms")


def is_auto(config: Config) -> bool:
    return config.model.get("name") == AUTO


def auto_problems(config: Config) -> list[str]:
    limits = {key: getattr(config, key) for key in _LIMITS if getattr(config, key) is not None}
    if not is_auto(config):
        return [f"{key} belongs to model=auto. Use that, or leave {key} out." for key in limits]
    problems = [f"{key} must be a number above 0, not {one}." for key, one in limits.items() if not one > 0]
    if len(config.model) > 1 or config.pretrained not in (False, True):
        problems.append(
            "model=auto chooses the model and its weights. Leave out their options, or name a model."
        )
    if not config.probe:
        problems.append("model=auto chooses by probing. Use it with recipe=finetune and probe=true.")
    if config.data_only or config.dist.name != "none" or is_in_cluster(config):
        problems.append(
            "model=auto chooses by training on one machine, so it does not go with dist or data_only. "
            "Run it without them, and then repeat its choice: python -m train --config-dir RUN"
        )
    return problems


def with_chosen_model(job: Job, config: Config) -> Job:
    """Search, unless the job resumes a run that has chosen already."""
    earlier = _earlier_choice(config)
    if earlier:
        return job_for(Choice(**earlier), job, config)
    return best_job(job, config)


def _earlier_choice(config: Config) -> dict[str, Any] | None:
    if not config.run_dir:
        return None
    folder = user_path(config.run_dir)
    refuse_to_overwrite(folder, config.resume)
    if not (folder / RUN_FILE).exists():
        return None
    choice = read_versioned_json(folder / RUN_FILE, RUN_VERSION).get("search")
    if not choice:
        raise ZooError(
            f"The run in {folder} did not begin with model=auto. Name its model, as in its config.yaml."
        )
    return choice
