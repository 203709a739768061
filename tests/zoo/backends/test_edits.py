"""A model's call follows every edit of its arrays, and reads no more of them than it must."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zoo
from tests.support import noise, randomize, relative_error
from zoo.backends import edits


def test_a_call_sees_every_edit_of_the_arrays(normed):
    model = randomize(normed(input_shape=(3, 28, 28)))
    batch, weight = noise(model), model.params["a_conv_weight"]
    before = model(batch)
    weight[:] = weight[:, ::-1].copy()
    assert relative_error(model(batch[:, ::-1]), before) < 1e-5
    assert np.array_equal(pickle.loads(pickle.dumps(model))(batch), model(batch))
    model.params["fc_bias"] = model.params["fc_bias"][:3]
    with pytest.raises(zoo.ZooError, match="fc_bias is"):
        model(batch)


@pytest.fixture
def checked(monkeypatch):
    """Calls a model, and gives its logits with the number of arrays that were read for edits."""
    real, counts = edits._checksum, []
    monkeypatch.setattr(edits, "_checksum", lambda array: counts.append(1) or real(array))

    def call(model):
        counts.clear()
        return model(noise(model)), len(counts)

    return call


@pytest.mark.parametrize("holder", [lambda model: model, copy.copy])
def test_only_arrays_that_are_held_elsewhere_are_read_on_each_call(holder, tmp_path, checked):
    zoo.get_model("mlp").save(tmp_path)
    for model in (zoo.get_model("mlp"), zoo.import_model(tmp_path)):
        other, (before, _) = holder(model), checked(model)
        assert checked(model)[1] == 0
        view = list(other.params.values())[-1][::-1]
        for step in (1, 2):
            view += 1
            logits, count = checked(model)
            assert np.allclose(logits, before + step, atol=1e-5)
        assert count == 1
        view += 1
        del view  # Its last edit still counts.
        assert np.allclose(checked(model)[0], before + 3, atol=1e-5)
        assert checked(model)[1] == 0


@given(
    st.lists(
        st.sampled_from(["edit", "hold dict", "hold array", "hold view", "edit held", "drop", "call"]),
        max_size=12,
    )
)
def test_no_order_of_holding_and_editing_hides_an_edit(actions):
    model, held = zoo.get_model("mlp", widths=[], input_shape=(1, 2, 2), seed=0), []
    name, batch, added = list(model.params)[-1], noise(model), 0
    before = model(batch)
    for action in [*actions, "call"]:
        if action == "edit":
            model.params[name] += 1
        elif action == "edit held" and held:
            (held[-1][name] if isinstance(held[-1], dict) else held[-1])[...] += 1
        elif action.startswith("hold"):
            held.append(model.params if "dict" in action else model.params[name])
            held[-1] = held[-1].reshape(1, -1)[0] if "view" in action else held[-1]
        elif action == "drop":
            held.clear()
        elif action == "call":
            assert np.allclose(model(batch), before + added, atol=1e-5)
        added += action == "edit" or (action == "edit held" and bool(held))


def test_assigned_and_given_arrays_stay_editable():
    assigned = zoo.get_model("mlp")
    batch, arrays = noise(assigned), zoo.get_model("mlp").params
    assigned(batch)
    assigned.params = arrays
    for model in (assigned, zoo.Model(assigned.symbol, arrays, assigned.card)):
        before = model(batch)
        list(arrays.values())[-1][:] += 1
        assert np.allclose(model(batch), before + 1, atol=1e-5)


def test_replaced_arrays_are_not_used_for_another_size():
    model = zoo.get_model("darknet_tiny", input_shape=(3, 32, 32), seed=0)
    larger, untouched = np.tile(noise(model), 2), copy.deepcopy(model)
    model(noise(model))
    replaced, model.params = model.params, copy.deepcopy(model.params)
    for array in replaced.values():
        array *= 2
    assert np.array_equal(model(larger), untouched(larger))
