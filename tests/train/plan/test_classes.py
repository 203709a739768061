"""A model's outputs, the data's labels and a teacher's outputs mean the same classes."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

import train
import zoo
from tests.colours import QUICK, built, folder_of, images_of, residual
from tests.support import largest_difference, metrics, put, train_command

BGR = ["blue", "green", "red"]


@pytest.fixture
def trained(register):
    model = built(residual, BGR)
    train.fit(model, images_of(BGR), **QUICK)
    assert model.evaluate(images_of(BGR, seed=1)).top1 == 1
    return model


def test_some_of_a_models_classes_are_matched_by_name(trained):
    data = folder_of("images", ["green", "red"])
    summary = train.fit(trained, data, data, **QUICK)
    assert trained.classes == BGR
    assert summary["val_top1"] == trained.evaluate(data).top1 == 1


def test_numbers_to_train_and_names_to_validate_agree(trained):
    val = folder_of("images", ["green", "red"])
    summary = train.fit(trained, images_of(BGR), val, **QUICK)
    assert summary["val_top1"] == trained.evaluate(val).top1 == 1


def test_some_of_a_multi_label_models_classes_are_matched_by_name(register):
    model = built(residual, BGR)
    folder_of("images", ["green", "red", "yellow"])
    labels = {"green": "green", "red": "red", "yellow": '"green,red"'}
    rows = [f"{path},{labels[path.parent.name]}" for path in sorted(Path("images").glob("*/*"))]
    table = put("tags.csv", "\n".join(["file,labels", *rows]).encode())
    summary = train.fit(model, table, table, multi_label=True, **QUICK | {"epochs": 8, "lr": 0.3})
    result = model.evaluate(table)
    assert (model.classes, set(result.per_class)) == (BGR, {"green", "red"})
    assert summary["val_map"] == result.map > 0.95


@pytest.mark.parametrize("names", [["blue", "green", "red", "yellow"], ["green", "yellow"]])
def test_other_classes_get_a_new_head_as_in_the_command(names, trained):
    trained.save("old")
    before, data = copy.deepcopy(trained), folder_of("images", names)
    train.fit(trained, data, epochs=1, lr=0)
    settings = ("epochs=1", "lr=0", "calibrate=false", "probe=false")
    train_command("model=import", "model.path=old", "data=folder", f"data.root={data}", *settings)
    for model in (trained, zoo.import_model("run")):
        assert model.classes == names
        for name in set(names) & set(BGR):
            row, old_row = names.index(name), BGR.index(name)
            assert np.array_equal(model.params["fc_weight"][row], before.params["fc_weight"][old_row])
    assert np.array_equal(trained.params["fc_weight"], zoo.import_model("run").params["fc_weight"])


def test_a_teacher_without_class_names_is_refused_for_a_student_with_them(trained):
    trained.classes = ["0", "1", "2"]
    with pytest.raises(zoo.ZooError, match=r"teacher residual has no class names.*Assign teacher\.classes"):
        train.fit(built(residual, BGR), folder_of("images", BGR), teacher=trained)


@pytest.mark.parametrize("engine", ["mxnet", "torch"])
def test_a_teacher_with_fewer_classes_teaches_those_that_it_has(engine, trained):
    names = ["yellow", "red", "green", "blue"]
    student, (images, _) = built(residual, names, seed=1), images_of(BGR)
    untaught = student.params["fc_weight"][0].copy()
    wrong_labels = np.zeros(len(images), int)
    only_teacher = {"teacher": trained, "teacher_weight": 1, "weight_decay": 0, "teacher_temperature": 1}
    train.fit(student, (images, wrong_labels), engine=engine, **only_teacher, **QUICK)
    assert np.array_equal(student(images)[:, :0:-1].argmax(axis=1), trained(images).argmax(axis=1))
    assert np.array_equal(student.params["fc_weight"][0], untaught)


def test_thresholds_of_an_earlier_validation_do_not_outlive_new_training(register):
    model, (images, labels) = built(residual, BGR), images_of(BGR)
    data = images, np.eye(3)[labels]
    train.fit(model, data, data, multi_label=True, **QUICK)
    assert 0.5 not in model.thresholds
    train.fit(model, data, run_dir="again", **QUICK)
    assert model.thresholds == zoo.import_model("again").thresholds == [0.5] * 3


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_metric_sees_the_whole_validation_set(replicas, register):
    def macro_f1(logits, labels):
        return f1_score(labels, logits.argmax(axis=1), average="macro")

    model, (images, labels) = built(residual, BGR), images_of(BGR, each=11, seed=1)
    labels[:16] = 0
    settings = QUICK | {"cpu_replicas": replicas, "metrics": {"f1": macro_f1}, "run_dir": "run"}
    summary = train.fit(model, images_of(BGR), (images, labels), **settings)
    per_batch = np.mean([macro_f1(model(images[at : at + 8]), labels[at : at + 8]) for at in range(0, 33, 8)])
    assert summary["val_f1"] == metrics("run", "val")[-1]["f1"] == macro_f1(model(images), labels)
    assert summary["val_f1"] != pytest.approx(per_batch, abs=0.01)


def test_a_failed_fit_leaves_the_old_head(trained):
    def fail(_event):
        raise KeyError

    before = copy.deepcopy(trained)
    with pytest.raises(KeyError):
        train.fit(trained, folder_of("images", ["green", "yellow"]), callbacks=[fail], **QUICK)
    assert (trained.card, largest_difference(before, trained)) == (before.card, 0)


def test_a_validation_set_is_numbered_as_evaluate_numbers_it(trained):
    data, (images, _) = folder_of("images", ["green", "red"]), images_of(["red"])
    for val in ((images, [2] * len(images)), folder_of("all", BGR)):
        summary = train.fit(trained, data, val, freeze="backbone", **QUICK | {"lr": 0.001})
        assert summary["val_top1"] == trained.evaluate(val).top1 == 1


@pytest.mark.parametrize("names", [["2", "0", "1"], ["a", "a, b", "b"]])
@pytest.mark.parametrize("is_table", [False, True])
def test_a_models_own_names_are_recognised_though_they_look_like_numbers_or_lists(names, is_table, trained):
    trained.classes, files = names, sorted(map(str, Path(folder_of("images", BGR)).glob("*/*")))
    data = pd.DataFrame({"file": files, "label": np.repeat(names, 8)})
    if is_table:
        data.to_csv(data := "set.csv", index=False)
    summary = train.fit(trained, data, data, freeze="backbone", epochs=1, lr=0)
    assert (trained.classes, summary["val_top1"], trained.evaluate(data).top1) == (names, 1, 1)


def test_images_of_one_class_are_refused_unless_a_teacher_labels_them(trained):
    images, labels = images_of(BGR)
    student = built(residual, BGR, seed=1)
    with pytest.raises(zoo.ZooError, match="All training images have the label 'blue'"):
        train.fit(student, (images, labels * 0), **QUICK)
    train.fit(student, (images, labels * 0), teacher=trained, teacher_weight=1, **QUICK)
    assert student.evaluate(images_of(BGR, seed=1)).top1 == 1
