"""Plans a run once, for the command and ``fit`` alike. Nothing is left to ``auto`` afterwards."""

import logging
from dataclasses import asdict, dataclass, replace
from typing import Any

from train.config import DataConfig
from train.config.settings import AUTO, Settings
from train.engines.inference import Inference
from train.objective import Objective
from train.plan import migration
from train.plan.batch_size import largest_batch_size, scaled_learning_rates
from train.plan.cached_views import cached_views
from train.plan.classes import refuse_one_label
from train.plan.engine import engine_for
from train.plan.fine_tuning import (
    has_recipes_lr,
    with_head_settings,
    with_length_and_balance,
    with_what_learns,
)
from train.plan.frozen_runtime import placement_of, runtime_for_frozen
from train.plan.identity import Identity, run_identity
from train.plan.inputs import TrainingSets, left_open, model_and_data, resized_by
from train.plan.job import Job
from train.plan.objective import distillation_from, objective_for
from train.plan.sizes import check_sizes
from train.plan.stopped_run import StoppedRun, find_stopped_run
from train.plan.training_graph import graph_to_train
from train.plan.validation import with_validation_settings
from train.reporting.hooks import Hooks
from zoo import Model, ZooError
from zoo.cluster.team import Team
from zoo.data.augment import SETTINGS
from zoo.graph import Graph
from zoo.importing import import_trained
from zoo.model import require_usable, stored
from zoo.runtime import Symbol
from zoo.runtime.precisions import native_precisions
from zoo.system.outputs import RUN_VERSION

log = logging.getLogger(__name__)

# The settings for which config.yaml has the plan's value
_DECIDED = (
    *("epochs", "freeze", "freeze_bn", "balanced", "label_smoothing"),
    *("batch_size", "lr", "head_lr", "lr_batch_size"),
)


@dataclass(frozen=True, kw_only=True)
class Plan:
    # As the run begins. A resumed run takes its weights from its checkpoint instead.
    model: Model
    # The model's graph, as the engine trains it
    training_symbol: Symbol
    # How the data is read, and the two sets that this gives
    data: DataConfig
    sets: TrainingSets
    objective: Objective
    settings: Settings
    identity: Identity
    hooks: Hooks
    # What config.yaml says
    config: dict[str, Any]
    # The version of the run folder that the run began in
    began_in_version: int
    is_from_script: bool
    sweep_dir: str | None
    # Whether kept_views was "auto"
    chose_cached_views: bool
    # Whether the learning rates are the recipe's, and not the user's
    has_recipes_lr: bool
    # The precisions that this machine could take, starting with its own choice
    precisions: tuple[str, ...]
    stopped: StoppedRun | None
    # Where a teacher or a frozen backbone runs, if on the CPU
    frozen_runtime: str
    # The keys of ``data`` that a probe may choose
    left_open: frozenset[str]
    # As the job has them
    search: dict[str, Any] | None
    known_features: dict[Any, Any]

    def with_augmentation(self, choices: dict[str, Any]) -> "Plan":
        """Take over what a probe has chosen for keys of ``data``."""
        augment = replace(self.sets.augment, **{key: choices[key] for key in choices.keys() & SETTINGS})
        sets, data = replace(self.sets, augment=augment), replace(self.data, **choices)
        preprocess = self.model.preprocess
        if "crop_fraction" in choices:
            preprocess = replace(preprocess, crop_fraction=choices["crop_fraction"])
        if "resize" in choices:
            preprocess = resized_by(preprocess, choices["resize"])
        model = Model(
            self.model.symbol, stored(self.model).arrays, replace(self.model.card, preprocess=preprocess)
        )
        return replace(
            self,
            model=model,
            sets=sets,
            data=data,
            identity=run_identity(model, sets, self.objective, self.began_in_version == 1),
            config=self.config | _data_as_run(data, sets, self.is_from_script),
        )

    def inference_for(self, model: Model, images_at_once: int) -> Inference:
        """Set up a model that does not learn, for this run's batches."""
        on_cpu = placement_of(self.frozen_runtime)
        return Inference(model, self.settings, self.sets.train.preprocessed, images_at_once, on_cpu)

    def agreed_with(self, team: Team) -> "Plan":
        """Settle what one machine cannot know: the others' devices, and what the chief's folder holds."""
        settings = replace(self.settings)
        of_each = team.gather([self.precisions, settings.kept_views])
        chiefs_precisions, chiefs_views = of_each[0]
        common = [one for one in chiefs_precisions if all(one in theirs for theirs, _ in of_each)]
        if common:  # Otherwise the workers were given different settings, which the run reports.
            settings.precision = common[0]
        if self.chose_cached_views:
            settings.kept_views = chiefs_views
        return replace(self, settings=settings, config=self.config | {"precision": settings.precision})


def make_plan(job: Job, is_alone: bool) -> Plan:
    """Decide all that a job leaves open. ``is_alone`` says that no other process trains with this one."""
    stopped = find_stopped_run(job.settings)
    if stopped:
        stopped = migration.with_all_decisions(stopped)
        job = migration.job_as_begun(stopped, job)
    began_in_version = migration.began_in_version(stopped) if stopped else RUN_VERSION
    teacher = _open_teacher(job.teacher)
    model, sets, data = model_and_data(job, stopped)
    require_usable(model)
    earlier = stopped.decisions if stopped else {}
    settings = with_what_learns(job.settings, model, sets.train, earlier)
    is_recipes_lr = has_recipes_lr(settings)
    job = replace(job, settings=with_head_settings(settings, model, bool(job.loss)))
    check_sizes(model, job.settings, sets.train)
    if not (stopped or teacher or job.loss):  # A teacher or a user's loss can do without labels.
        refuse_one_label(sets.train, model.card)

    distillation = distillation_from(teacher, model.card, sets.train, job.settings, began_in_version == 1)
    objective = objective_for(model.card, sets, job.settings, job.loss, distillation)
    job.hooks.check_names(objective.task.titles)
    to_train = Model(graph_to_train(model, job.settings), stored(model).arrays, model.card)
    settings, precisions = _decided_settings(job, model, to_train, sets, objective, stopped, is_alone)
    settings = with_validation_settings(settings, to_train, objective, job.hooks, bool(sets.val))
    if stopped and stopped.progress["format_version"] == 1:
        migration.warn_of_mended_faults(model, settings)
    return Plan(
        model=model,
        training_symbol=to_train.symbol,
        data=data,
        sets=sets,
        objective=objective,
        settings=settings,
        identity=run_identity(model, sets, objective, has_old_checkpoints=began_in_version == 1),
        hooks=job.hooks,
        config=_config_as_run(job, data, sets, teacher, settings),
        began_in_version=began_in_version,
        is_from_script=job.is_from_script,
        sweep_dir=job.sweep_dir,
        chose_cached_views=job.settings.kept_views == AUTO,
        has_recipes_lr=is_recipes_lr,
        precisions=precisions,
        stopped=stopped,
        frozen_runtime=runtime_for_frozen(teacher or model, len(sets.train), settings, stopped),
        left_open=left_open(job, model, sets.train),
        search=job.search or earlier.get("search"),
        known_features=job.known_features,
    )


def _decided_settings(
    job: Job,
    model: Model,
    to_train: Model,
    sets: TrainingSets,
    objective: Objective,
    stopped: StoppedRun | None,
    is_alone: bool,
) -> tuple[Settings, tuple[str, ...]]:
    """Replace each "auto". A resumed run keeps what it had, as far as its devices allow."""
    earlier = stopped.decisions if stopped else {}
    engine = engine_for(model, job.settings, bool(job.loss), earlier.get("engine"))
    if engine.reason:
        log.info(f"engine=auto takes {engine.title}, since {engine.reason}.")
    settings = replace(job.settings, engine=engine.name)

    precisions = [settings.precision]
    if settings.precision == AUTO:
        has_batch_norm = any(node.op == "BatchNorm" for node in Graph(model.symbol).operators)
        native = native_precisions(settings.engine, settings.gpu_ids, has_batch_norm)
        precisions = sorted(native, key=lambda one: one != earlier.get("precision"))
    settings.precision = precisions[0]

    if settings.batch_size == AUTO:
        settings.batch_size = earlier.get("batch_size") or largest_batch_size(to_train, sets.train, settings)
    settings = scaled_learning_rates(settings)
    settings = with_length_and_balance(settings, sets.train, earlier)

    if stopped and settings.kept_views in (AUTO, earlier["kept_views"]):
        settings.kept_views = earlier["kept_views"]
    else:
        settings.kept_views = cached_views(to_train, sets, settings, bool(objective.distillation), is_alone)
    return settings, tuple(precisions)


def _open_teacher(teacher: Any) -> Model | None:
    """Open the model to distil from, if any: a Model, or whatever ``import_model`` takes."""
    if teacher is None:
        return None
    if isinstance(teacher, Model):
        return Model(*stored(teacher))  # It may be the student, whose weights are about to change.
    try:
        return Model(*stored(import_trained(teacher)))  # This refuses an INT8 file.
    except ZooError as error:
        raise ZooError(
            f"The teacher cannot be opened: {error}\nOne that needs options becomes a single folder with "
            "`python -m zoo convert`."
        ) from error


def _config_as_run(
    job: Job, data: DataConfig, sets: TrainingSets, teacher: Model | None, settings: Settings
) -> dict[str, Any]:
    """Fill the plan's choices into the config. That of a script describes what cannot be written down."""
    config = job.config | {key: getattr(settings, key) for key in _DECIDED}
    if job.is_from_script:
        config["teacher"] = teacher.name if teacher else None
    return config | _data_as_run(data, sets, job.is_from_script)


def _data_as_run(data: DataConfig, sets: TrainingSets, is_from_script: bool) -> dict[str, Any]:
    if not is_from_script:
        return {"data": asdict(data)}
    augment = {key: getattr(sets.augment, key) for key in SETTINGS}
    function = sets.augment.function
    if function:
        augment["function"] = getattr(function, "__name__", type(function).__name__)
    return {"augment": augment if sets.augment.is_random else None}
