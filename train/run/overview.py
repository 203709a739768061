"""What the log says before a run and after it, and ``summary.json``."""

import logging
import math
import shlex
from collections import Counter
from typing import Any

from train.config.settings import Settings
from train.loop import Loop
from train.plan import Plan
from train.plan.sizes import describe_sizes
from train.reporting.observers import Best
from train.run.chief import Chief
from zoo.card import Card
from zoo.cluster.team import LinkedTeam
from zoo.data.loader.order import shares
from zoo.system.outputs import RUN_VERSION, SUMMARY_FILE
from zoo.system.storage import write_json
from zoo.system.text import counted
from zoo.tasks.figures import describe_interval

log = logging.getLogger(__name__)

_PARTS_LISTED = 8
_FINISHED = ("epochs", "patience")


def log_plan(plan: Plan, loop: Loop, chief: Chief, learning: int) -> None:
    """Say what is about to be trained. ``learning`` is the number of parameters that are not frozen."""
    model, settings, step = plan.model, plan.settings, loop.progress.step
    shape, size = "x".join(map(str, model.input_shape)), f"{model.num_parameters:,}"
    validation = "no validation, so no best checkpoint"
    if plan.sets.val:
        validation = f"{len(plan.sets.val):,} for validation"
    log.info(f"model   {model.name}: {shape} -> {len(model.classes)} classes, {size} parameters")
    if learning < model.num_parameters and settings.frozen_patterns:
        log.info(f"frozen  {model.num_parameters - learning:,} parameters; the other {learning:,} train")
    if settings.kept_views:
        views = counted(settings.kept_views, "fixed view")
        log.info(
            f"cached  the features of {views} of each image; kept_views=0 computes new ones in every epoch"
        )
    if settings.sizes:
        log.info(f"sizes   {describe_sizes(settings, model.input_shape)}")
    if plan.objective.distillation:
        log.info(
            f"teacher {plan.objective.distillation.teacher}, for {settings.teacher_weight:.0%} of the loss"
        )
    log.info(f"data    {len(plan.sets.train):,} samples for training, {validation}")
    log.info(f"classes {chief.classes.sizes()}")
    log.info(f"engine  {loop.engine.describe()}")
    if isinstance(loop.team, LinkedTeam):
        log.info(
            f"cluster {loop.team.describe()}; each worker sends and gets {learning * 4 / 1e6:.3g} MB a step"
        )
    log.info(f"recipe  {_recipe(settings, loop.progress.train_data.part_sizes())}")
    log.info(f"run     {chief.folder}" + (f", resumed after step {step}" if step else ""))


def sum_up(plan: Plan, loop: Loop, chief: Chief | None, card: Card) -> dict[str, Any]:
    """Write the summary, and give it to every worker. None returns before it is written."""
    progress, summary = loop.progress, None
    unreadable = set().union(*loop.team.gather(list(progress.train_data.skipped)))
    if chief:
        reason = progress.reason_to_stop()
        headlines = [str(plan.settings.best_by), loop.objective.task.best_by]
        summary = {
            "format_version": RUN_VERSION,
            "run_dir": str(chief.folder),
            "steps": progress.step,
            "finished": reason in _FINISHED,
            "stopped_by": reason,
            "batch_size": progress.settings.batch_size,
            **chief.reporter.figures(list(plan.hooks.metrics), headlines, validates=progress.has_validation),
            **_figures_of_best(progress.best, headlines),
            "temperature": card.temperature,
            "train_unreadable": len(unreadable),
        }
        write_json(chief.folder / SUMMARY_FILE, summary)
        if card.temperature != 1:
            log.info(
                "Calibrated the probabilities on validation. "
                f"The last checkpoint has a temperature of {card.temperature:.3g}."
            )
        _log_ending(plan, loop, chief)
        if plan.search and reason in _FINISHED:
            log.info("\n".join(["model=auto tried:", *plan.search["table"]]))
    return loop.team.from_chief(summary)


def _figures_of_best(best: Best | None, names: list[str]) -> dict[str, Any]:
    """Give the best checkpoint's figures. A sweep's optimiser gets the first."""
    figures: dict[str, Any] = {}
    for name in names:
        figures[f"best_val_{name}"] = best and best.figures[name]
        figures[f"best_val_{name}_interval"] = best and best.intervals.get(name)
    return figures | {"best_step": best and best.step}


def _describe_best(plan: Plan, best: Best) -> str:
    task = plan.objective.task
    title, styles = best.by, (".4g", ".3g")
    if best.by not in ("loss", *plan.hooks.metrics):
        title, styles = (task.titles | task.further_titles)[best.by], (".2%", ".1%")
    score = format(best.figures[best.by], styles[0])
    text = f"The checkpoint 'best' is from step {best.step:,}, with validation {title} {score}"
    if best.by in best.intervals:
        text += f" ({describe_interval(best.intervals[best.by], styles[1])})"
    return f"{text}."


def _log_ending(plan: Plan, loop: Loop, chief: Chief) -> None:
    progress, reason, folder = loop.progress, loop.progress.reason_to_stop(), chief.folder
    if reason == "patience":
        log.info(f"Stopping early: validation has not improved within patience={progress.settings.patience}.")
    if reason in _FINISHED:
        steps = counted(progress.step, "step")
        log.info(f"Finished after {steps}. Checkpoints are in {folder / 'checkpoints'}.")
        if progress.best:
            log.info(_describe_best(plan, progress.best))
        for line in chief.classes.closing_lines():
            log.info(line)
        if chief.validation_set:
            log.info(f"Mistakes: python -m zoo evaluate {shlex.quote(str(folder))} --report report.html")
    else:
        log.info(f"Stopped after step {progress.step:,}.")
        log.info(_how_to_continue(plan.sweep_dir or str(folder), reason, plan.is_from_script))
    log.info(f"Curves: tensorboard --logdir {shlex.quote(str(folder))}")


def _how_to_continue(resume_dir: str, reason: str | None, from_script: bool) -> str:
    change = "without max_steps and with" if reason == "max_steps" else "with"
    if from_script:
        return f"To continue, call fit again {change} run_dir={resume_dir!r}, resume=True"
    return f"To continue, repeat the command {change} run_dir={shlex.quote(resume_dir)} resume=true"


def _recipe(settings: Settings, of_workers: list[int]) -> str:
    head = "" if settings.head_lr is None else f", head at {settings.head_lr:g}"
    parts = [part for size in of_workers for part in shares(size, settings.devices)]
    batch = f"batch {settings.batch_size}"
    if len(parts) > _PARTS_LISTED:
        terms = (f"{count} x {size}" for size, count in Counter(parts).items())
        batch += f" = {' + '.join(terms)} over the devices"
    elif len(parts) > 1:
        batch += f" = {' + '.join(map(str, parts))} over the devices"
    if settings.accumulate > 1:
        batch += f", in {settings.accumulate} passes of {math.ceil(parts[0] / settings.accumulate)}"
    rate = f"{settings.optimizer} at lr {settings.lr:g}{head} ({settings.schedule})"
    decay = f", weight decay {settings.weight_decay:g}" if settings.weight_decay else ""
    recipe = f"{counted(settings.epochs, 'epoch')}, {rate}{decay}, {batch}"
    return f"{recipe}; validation and checkpoints use averaged weights" if settings.ema_decay else recipe
