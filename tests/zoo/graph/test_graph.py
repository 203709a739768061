"""The table of operators against MXNet's own registry, and what follows from the table."""

import ctypes
import re

import numpy as np
import pytest

from tests.translations import bare_model
from zoo import mx
from zoo.execution.precision import in_float16
from zoo.graph import Graph
from zoo.graph.node import operator
from zoo.graph.operators import OPERATORS

# MXNet leaves these as None, and then acts as the table says.
EFFECTIVE = {"layout", "count_include_pad", "temperature", "lhs_begin", "rhs_begin"}


def registered_settings(op):
    """Each setting's description, such as "float, optional, default=0.899999976"."""
    library, handle = mx.base._LIB, ctypes.c_void_p()
    mx.base.check_call(library.NNGetOpHandle(op.encode(), ctypes.byref(handle)))
    texts, count = [ctypes.c_char_p() for _ in range(4)], ctypes.c_uint()
    names, kinds, notes = (ctypes.POINTER(ctypes.c_char_p)() for _ in range(3))
    outputs = map(ctypes.byref, (*texts[:2], count, names, kinds, notes, *texts[2:]))
    mx.base.check_call(library.MXSymbolGetAtomicSymbolInfo(handle, *outputs))
    return {names[index].decode(): kinds[index].decode() for index in range(count.value)}


@pytest.mark.parametrize("op", [op for op, kind in OPERATORS.items() if kind.settings])
def test_the_defaults_are_mxnets(op):
    theirs, bare = registered_settings(op), operator("bare", op)
    for name, declared in OPERATORS[op].settings.items():
        stated = re.search(r"default='?([^']*)", theirs[name])
        if not stated or name == "scalar":  # It is required.
            assert isinstance(declared, type) or declared == (), name
        elif stated[1] == "None":
            assert name in EFFECTIVE or bare[name] in (None, ()), name
        else:
            assert bare.changed(**{name: stated[1]})[name] == pytest.approx(bare[name]), name


@pytest.mark.parametrize(
    ("op", "name", "text", "value"),
    [
        ("BatchNorm", "fix_gamma", "0", False),
        ("BatchNorm", "use_global_stats", "true", True),
        ("BatchNorm", "eps", "2e-05", 2e-5),
        ("Convolution", "kernel", "[3L, 5L]", (3, 5)),
        ("Convolution", "layout", "None", "NCHW"),
        ("slice", "end", "(None, -1)", (None, -1)),
        ("slice_axis", "end", "None", None),
    ],
)
def test_a_setting_is_typed_however_it_is_written(op, name, text, value):
    assert operator("node", op, **{name: text})[name] == value


def test_a_product_of_matrices_counts_as_work_and_runs_in_half_precision():
    rows = mx.sym.var("data").reshape((0, 5, 12))
    scores = mx.sym.batch_dot(rows, rows, transpose_b=True, name="scores")
    model = bare_model(mx.sym.batch_dot(scores, rows, transpose_a=True, name="mixed"), (3, 4, 5))
    assert [layer.macs for layer in model.summary().layers] == [0, 5 * 5 * 12, 5 * 12 * 5]
    internals = in_float16(Graph(model.symbol)).symbol.get_internals()
    types = dict(zip(internals.list_outputs(), internals.infer_type(data="float32")[1], strict=True))
    assert types["scores_output"] == types["mixed_output"] == np.float16
