"""Resumes and repeats the runs that version 1 of the run folder holds.

Such a run keeps the choices that it began with, even where a new run would choose otherwise. Where a mended
fault changes what it computes all the same, the log says so.
"""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from train.config.recipes import with_recipe
from train.config.settings import Settings
from train.plan.job import Job
from train.plan.stopped_run import StoppedRun
from zoo import Model, ZooError
from zoo.card import CLASSIFICATION, Card
from zoo.data import Augment
from zoo.data.samples import Dataset
from zoo.graph.digest import graph_digest
from zoo.graph.heads import before_probabilities, ends_in_embedding, find_heads
from zoo.graph.structure import Structure
from zoo.model import stored
from zoo.model.folder import read_model
from zoo.runtime import mx
from zoo.system.outputs import CARD_FILE, CHECKPOINTS, CONFIG_FILE, SYMBOL_FILE
from zoo.system.storage import read_file
from zoo.system.text import read_text

log = logging.getLogger(__name__)

# What run.json means by leaving a decision out
_UNSTATED = {"engine": "mxnet", "kept_views": 0}
_CHANGED_IN_RECIPES = ("train_interpolation", "rand_variant", "rand_magnitude", "erase_noise")


def began_in_version(run: StoppedRun) -> int:
    return run.decisions.get("began_in_version", run.progress["format_version"])


def with_all_decisions(run: StoppedRun) -> StoppedRun:
    """Fill in what version 1 of run.json lacks. Only config.yaml held the precision, and that may be gone."""
    decisions = _UNSTATED | run.progress["identity"] | run.decisions
    decisions.setdefault("multi_label", run.card.task != CLASSIFICATION)
    with suppress(OSError, ValueError, yaml.YAMLError):
        decisions.setdefault(
            "precision", OmegaConf.select(OmegaConf.load(run.folder / CONFIG_FILE), "precision")
        )
    return replace(run, decisions=decisions)


def augmentation_as_begun(run: StoppedRun, of_recipe: Augment) -> Augment:
    """Give the augmentation that ``fit`` took from a recipe, which differed from the command's."""
    stated = run.progress["identity"]
    begun = replace(
        of_recipe, **{key: stated[key] for key in ("random_crop", "mirror", "crop_aspect") if key in stated}
    )
    if begun != of_recipe:
        log.info("The run keeps the crops and flips that it began with. A new run would get the command's.")
    return begun


def job_as_begun(run: StoppedRun, job: Job) -> Job:
    """Give a stopped run what its recipe said at the time, and leave it uncalibrated."""
    if began_in_version(run) > 1:
        return job
    job = _with_settings(job, calibrate=False)
    if job.settings.probe:
        job = _without_probe(run, job)
    if job.augment or job.data.rand_variant != "timm":
        return job
    stated = vars(Augment()) | run.progress["identity"]
    begun = {key: stated[key] for key in _CHANGED_IN_RECIPES}
    log.info(
        "The run keeps the augmentation that it began with. A new run would get timm's, which is stronger."
    )
    return replace(job, data=replace(job.data, **begun))


def _without_probe(run: StoppedRun, job: Job) -> Job:
    """Put the run's own settings in the place of those that recipe=finetune has brought."""
    of_recipe, _ = with_recipe("finetune", {"gpus": job.settings.gpus})
    stated = vars(Settings()) | run.progress["identity"]
    begun = {
        key: stated[key]
        for key, value in of_recipe.items()
        if getattr(job.settings, key) == value and key not in ("gpus", "precision")
    }
    log.info("The run keeps the recipe that it began with. A new run would start from a linear probe.")
    return _with_settings(job, **begun)


def _with_settings(job: Job, **settings: Any) -> Job:
    return replace(job, settings=replace(job.settings, **settings), config=job.config | settings)


def model_as_begun(run: StoppedRun, given: Model, planned: Model, names: tuple[str, ...] | None) -> Model:
    """Give the model the head, the preprocessing and the order of classes that the run began with."""
    model = _with_trained_head(run, given, planned)
    # That release misread some image processors, timm's borders and test crops, and a missing Caffe mean.
    is_from_timm = run.card.origin.get("format") == "timm" or "/timm/" in run.card.origin.get("url", "")
    may_be_misread = is_from_timm or run.card.origin.get("format") in ("transformers", "caffe")
    if may_be_misread and run.card.preprocess != model.preprocess:
        log.info("The run keeps the preprocessing that it began with.")
        model.card = replace(model.card, preprocess=run.card.preprocess)
    if model.classes and not model.card.heads:  # That release took even an embedding for the head.
        model.card = replace(model.card, heads=find_heads(model.symbol, model.input_shape))
    if names and len(names) <= len(model.classes):
        _name_first_outputs(model, names)
    return model


def _with_trained_head(run: StoppedRun, given: Model, planned: Model) -> Model:
    """Take the checkpoint's graph in place of the planned one, if only their heads differ."""
    symbol = mx.sym.load_json(read_text(run.checkpoint / SYMBOL_FILE))
    has_new_head = planned.symbol is not given.symbol
    took_embedding_for_head = ends_in_embedding(symbol) and not ends_in_embedding(planned.symbol)
    _, task_of_last_layer = before_probabilities(symbol, run.card.input_shape)
    if not (has_new_head or took_embedding_for_head or task_of_last_layer):
        return planned
    _, weights, card = read_model(run.checkpoint)
    heads = find_heads(symbol, card.input_shape)
    in_head = {name for head in heads for name in head.weights}
    backbone = {(name, one.shape) for name, one in weights.items() if name not in in_head}
    is_same_backbone = backbone <= {(name, one.shape) for name, one in stored(given).arrays.items()}
    if not is_same_backbone or graph_digest(symbol) == graph_digest(planned.symbol):
        return planned
    log.info("The run keeps the head that it began with. A new run would get another.")
    return Model(symbol, weights, planned.card.with_outputs(card.classes, heads))


def _name_first_outputs(model: Model, names: tuple[str, ...]) -> None:
    """Give the data's class names to the outputs that have learnt them, which were matched by position."""
    spare = range(len(names), len(model.classes))
    if spare:
        log.info(f"The run's first {len(names)} outputs have learnt the data's classes, and get their names.")
    model.classes = [*names, *(f"unused {number}" for number in spare)]


def facts_in_version_1(train: Dataset, val: Dataset | None, loss: str) -> dict[str, Any]:
    """Name the data and the loss as version 1 of a checkpoint does: by 32 images, and no teacher's graph."""
    return {
        "data": train.fingerprint(),
        "loss": loss.partition(", whose graph is")[0],
        "val_data": val.fingerprint() if val else None,
    }


def warn_of_mended_faults(model: Model, settings: Settings) -> None:
    """Say what the run computes differently from here on."""
    changes = []
    if settings.drop_path:
        branches = Structure(model.symbol, model.input_shape).branches
        before = sum(not branch.has_projection for branch in branches)
        if before < len(branches):
            changes.append(
                f"drop_path covered {before} of the {len(branches)} residual branches, and now covers all"
            )
    if len(model.card.heads) > 1 and settings.head_lr is not None:
        changes.append("head_lr was ignored, and now acts on each of the model's heads")
    if len(model.card.heads) > 1 and settings.layer_decay < 1:
        changes.append("layer_decay slowed the model's heads, and now spares them")
    if settings.repeats > 1 and (settings.devices > 1 or settings.dist.name != "none"):
        changes.append("the copies of a repeated image shared a device, and now go to different ones")
    for change in changes:
        log.warning(f"An earlier release began this run, and it goes on differently: {change}.")


def upgrade_config(folder: Path, config: dict[str, Any]) -> None:
    """Make an earlier release's config.yaml mean what it meant then."""
    config.setdefault("calibrate", False)
    data = config["data"]
    data.setdefault("multi_label", False)  # The first read only the first of a record's labels.
    card_file = folder / CHECKPOINTS / "last" / CARD_FILE
    with suppress(ZooError):
        card = Card.parse(read_file(card_file), card_file)
        if data["crop_fraction"] != card.preprocess.crop_fraction:
            data["crop_fraction"] = None  # It recorded the usual crop, even for a model that kept its own.
        if card.trained is not None:  # Only an earlier release's model card leaves that open.
            return
        data["multi_label"] = card.task != CLASSIFICATION
        if config["model"]["name"] == "import" and not data["size"]:
            data["size"] = list(card.input_shape[1:])  # It gave any imported model 224 px.
