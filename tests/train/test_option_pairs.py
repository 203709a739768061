"""Every pair of the trainer's options is tried together, and the results are checked."""

import copy
import json
import random
from itertools import combinations, count, product
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

import train
import zoo
from tests.colours import built, folder_of, moved, residual
from tests.support import largest_difference, put, randomize, train_command
from zoo.card.novelty import of_length_one
from zoo.data import Augment

# The first value of each leaves the option off.
OPTIONS = {
    "task": ["classification", "multi_label"],
    "engine": ["mxnet", "torch"],
    "freeze": [None, "backbone", "stem*"],
    "kept_views": [0, 2],
    "sizes": [None, (12, 16)],
    "teacher": [False, True],
    "ema_decay": [0, 0.9],
    "drop_path": [0, 0.5],
    "zero_gamma": [False, True],
    "accumulate": [1, 2],
    "cpu_replicas": [1, 2],
    "class_order": ["the data's", "reversed"],
    "resume": [False, True],
    "calibrate": [False, True],
    "best_by": [None, "f1"],
}
CLASSES = ["blue", "green", "red"]
RECIPE = {
    "recipe": "finetune_sgd",
    "epochs": 3,
    "batch_size": 8,
    "lr": 0.1,
    "threads": 1,
    "keep_checkpoints": 1,
}
# Where all BatchNorm is frozen, these only share the same work out.
SHARING = ("accumulate", "cpu_replicas")


def is_possible(case):
    if case["freeze"] == "backbone" and case["zero_gamma"]:  # A frozen gamma cannot start at zero.
        return False
    computes_images_anew = case["sizes"] or case["teacher"] or case["drop_path"]
    return not case["kept_views"] or (case["freeze"] == "backbone" and not computes_images_anew)


def starts_processes(case):
    return case["engine"] == "torch" and case["cpu_replicas"] > 1


def pairs_in(case):
    return set(combinations(case.items(), 2))


def covering_cases():
    """Take the case with the most new pairs from a seeded sample, until the sample has none left."""
    generator = random.Random(0)
    drawn = ({name: generator.choice(values) for name, values in OPTIONS.items()} for _ in range(1500))
    sample = [(case, pairs_in(case)) for case in drawn if is_possible(case)]
    sample.sort(key=lambda one: len(options_set_in(one[0])))  # Of equals, the quickest is taken.
    wanted, cases = set().union(*(pairs for _, pairs in sample)), []
    while wanted:
        case, pairs = max(sample, key=lambda one: len(one[1] & wanted) / (1 + 99 * starts_processes(one[0])))
        cases.append(case)
        wanted -= pairs
    return cases


def options_set_in(case):
    return [name for name, values in OPTIONS.items() if case[name] != values[0]]


CASES = covering_cases()


def test_only_impossible_pairs_are_left_out():
    settings = ([(name, value) for value in values] for name, values in OPTIONS.items())
    every = {pair for first, second in combinations(settings, 2) for pair in product(first, second)}
    cached = ("kept_views", 2)
    assert every - set().union(*map(pairs_in, CASES)) == {
        (("freeze", None), cached),
        (("freeze", "stem*"), cached),
        (("freeze", "backbone"), ("zero_gamma", True)),
        (cached, ("sizes", (12, 16))),
        (cached, ("teacher", True)),
        (cached, ("drop_path", 0.5)),
        (cached, ("zero_gamma", True)),
    }


class Trainer:
    """Trains a case in the working folder, with ``fit`` or with the command."""

    def __init__(self, task):
        self._runs = (f"run{number}" for number in count())
        for name, seed in (("train", 0), ("val", 1)):
            folder_of(name, [*CLASSES, "yellow"], each=5 - seed, seed=seed)
            yellow = "red" if task == "classification" else '"red,green"'
            rows = [
                f"{one},{one.parent.name.replace('yellow', yellow)}" for one in sorted(Path(name).glob("*/*"))
            ]
            table = put(f"{name}.csv", "\n".join(["file,label", *rows]).encode())
            zoo.data.pack(table, f"{name}_set", multi_label=task == "multi_label")
        teacher = randomize(built(residual, CLASSES[1:] + CLASSES[:1], seed=2))
        teacher.thresholds = 0.5 if task == "multi_label" else None
        teacher.save("teacher")

    def fit(self, case, run_dir=None, seed=0, **further):
        model, run_dir = self.new_model(case, seed), run_dir or next(self._runs)
        settings = RECIPE | self._settings(case) | further
        summary = train.fit(
            model, "train_set.rec", "val_set.rec", augment=Augment(), run_dir=run_dir, **settings
        )
        return model, summary

    def command(self, case):
        self.new_model(case).save("start")
        data = ["data=records", "data.train=train_set.rec", "data.val=val_set.rec"]
        data += ["data.random_crop=true", "data.mirror=true"]
        keys = [f"{key}={json.dumps(value)}" for key, value in (RECIPE | self._settings(case)).items()]
        keys[0] = f"recipe={RECIPE['recipe']}"
        train_command("model=import", "model.path=start", *data, *keys, run_dir="command")
        return zoo.import_model("command/checkpoints/last")

    def new_model(self, case, seed=0):
        return built(residual, CLASSES[::-1] if case["class_order"] == "reversed" else CLASSES, seed)

    def _settings(self, case):
        settings = {key: case[key] for key in case if key not in ("task", "teacher", "class_order", "resume")}
        settings["sizes"] = list(case["sizes"] or ())
        if case["teacher"]:
            settings["teacher"] = "teacher"
        return {key: value for key, value in settings.items() if value not in (None, [])}


def check_frozen_weights(case, start, model):
    frozen = {None: (), "stem*": ("stem",), "backbone": ("stem", "first", "second")}[case["freeze"]]
    assert moved(start, model) == {name for name in start.params if not name.startswith(frozen)}


def check_each_option_acts(case, trainer, model):
    """Train again without each option in turn. Those left out have checks of their own."""
    for name in set(options_set_in(case)) - {"task", "engine", "resume", "best_by"}:
        without = case | {name: OPTIONS[name][0]}
        if name == "freeze":
            without["kept_views"] = 0
        difference = largest_difference(model, trainer.fit(without, novelty=False)[0])
        if name in SHARING and case["freeze"] == "backbone" and not case["drop_path"]:
            assert 0 < difference < 1e-5, name
        else:
            assert difference > 1e-4, name


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id="-".join(options_set_in(case)), marks=[pytest.mark.thorough] * (number > 0))
        for number, case in enumerate(CASES)
    ],
)
def test_options_work_together(case, register):
    trainer = Trainer(case["task"])
    model, summary = trainer.fit(case, "whole")
    assert (model.task, model.classes) == (case["task"], CLASSES)
    assert json.loads(Path("whole/run.json").read_text())["engine"] == case["engine"]

    saved = zoo.import_model("whole/checkpoints/last")
    result = saved.evaluate("val_set.rec")
    for score in result.titles:
        assert summary[f"val_{score}"] == pytest.approx(getattr(result, score), abs=1e-6)
    assert (saved.card, largest_difference(model, saved)) == (model.card, 0)

    for checkpoint in (saved, zoo.import_model("whole")):
        refitted = copy.deepcopy(checkpoint)
        refitted.fit_novelty("train")
        expected = refitted.card.novelty.gaussian.mean
        if case["freeze"] == "backbone":  # Its summary is of the embeddings alone.
            expected = of_length_one(checkpoint.embed("train")).mean(axis=0)
        np.testing.assert_allclose(checkpoint.card.novelty.gaussian.mean, expected, atol=1e-5)

    if case["best_by"]:
        assert summary["best_val_f1"] == pytest.approx(
            fmean(zoo.import_model("whole").evaluate("val_set.rec").f1.values())
        )

    check_frozen_weights(case, trainer.new_model(case), model)
    if case["resume"]:
        trainer.fit(case, "stopped", max_steps=3)
        resumed, _ = trainer.fit(case, "stopped", seed=1, resume=True)
        assert (resumed.card, largest_difference(model, resumed)) == (model.card, 0)
    assert largest_difference(model, trainer.command(case)) == 0
    check_each_option_acts(case, trainer, model)
