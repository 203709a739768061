"""Writes two models in turn from forked processes, which it kills. Prints what it finds as JSON."""

import json
import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np

import zoo
from zoo.cli import commands

MODELS = {"old": zoo.get_model("mlp", seed=0), "new": zoo.get_model("mlp", seed=1, dropout=0.5)}
for key, model in MODELS.items():
    model.classes = [f"{key} {number}" for number in range(10)]
    model.save(key)
WRITES = {
    "save": lambda key, target: MODELS[key].save(target),
    "export": lambda key, target: MODELS[key].export(target),
    "convert": lambda key, target: commands(
        ["convert", key, "-o", target, "--force", "--json"], standalone_mode=False
    ),
}


def which(target):
    """Name the model that is there, or say how it is mixed."""
    found = zoo.import_model(target)
    has_dropout = "Dropout" in found.symbol.tojson()
    by_weights = [
        key
        for key, one in MODELS.items()
        if np.array_equal(one.params["fc_weight"], found.params["fc_weight"])
    ]
    return "/".join(sorted({found.classes[0].split()[0], "new" if has_dropout else "old", *by_weights}))


def litter():
    return sorted(map(str, Path("out").rglob(".*")))


def forked(work):
    process = os.fork()
    if not process:
        try:
            sys.stdout = sys.stderr
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return process


def ended(process):
    return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])


def die_at(count):
    """Have this process killed just before its so-manyth change to the disk."""
    events = iter(range(count))

    def hook(event, _arguments):
        if (
            event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod")
            and next(events, None) is None
        ):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def at_each_step(kind, target):
    seen, left = Counter(), []
    for count in range(100):
        MODELS["old"].save(target)
        left += litter()
        code = ended(forked(lambda: (die_at(count), WRITES[kind]("new", target))))  # noqa: B023
        seen[which(target)] += 1
        if code != -signal.SIGKILL:
            return {"seen": seen, "litter": left, "code": code}
    raise AssertionError


def at_random(kind, target, kills):
    def write(key):
        return forked(lambda: WRITES[kind](key, target))

    generator, seen, left, hidden = random.Random(0), Counter(), [], 0
    while seen.total() < int(kills):
        start = time.perf_counter()
        assert ended(write("old")) == 0
        seconds = time.perf_counter() - start
        left += litter()
        process = write("new")
        time.sleep(generator.uniform(0.2, 1.1) * seconds)
        os.kill(process, signal.SIGKILL)
        if ended(process) == -signal.SIGKILL:
            seen[which(target)] += 1
            hidden += bool(litter())
    assert ended(write("old")) == 0
    return {"seen": seen, "litter": left + litter(), "kills_that_left_hidden_files": hidden}


def side_by_side(kind, target, rounds):
    WRITES[kind]("old", target)
    writers = [forked(lambda: [WRITES[kind](key, target) for _ in range(int(rounds))]) for key in MODELS]  # noqa: B023
    seen, codes = Counter(), []
    for writer in writers:
        while not (status := os.waitpid(writer, os.WNOHANG))[0]:
            seen[which(target)] += 1
        codes.append(status[1])
    return {"seen": seen, "litter": litter(), "codes": codes}


def without_force(_kind, target):
    def convert(key):
        return forked(lambda: commands(["convert", key, "-o", target], standalone_mode=False))

    writers = list(map(convert, MODELS))
    winners = [key for key, writer in zip(MODELS, writers, strict=True) if ended(writer) == 0]
    return {"winners": winners, "seen": which(target), "litter": litter()}


print(json.dumps([globals()[name](*arguments) for name, *arguments in map(str.split, sys.argv[1:])]))
