"""What holds for the files of every format: their text encoding, and what their last layer says."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import zoo
from zoo import mx

SHAPE = (1, 2, 2)
PROTOTXT = """input: "data" input_shape { dim: 1 dim: 1 dim: 2 dim: 2 }
layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc" inner_product_param { num_output: 3 } }
layer { name: "bn" type: "BatchNorm" bottom: "fc" top: "bn" }
"""
CFG = "[net]\nchannels=1\nheight=2\nwidth=2\n[connected]\noutput=3\nbatch_normalize=1\nactivation=linear\n"


def caffe(ending):
    last = f'layer {{ name: "end" type: "{ending}" bottom: "bn" top: "end" }}' if ending else ""
    Path("net").write_text(PROTOTXT + last)


def darknet(ending):
    Path("net").write_text(CFG + ending)


def mxnet(ending):
    x = mx.sym.BatchNorm(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3, name="fc"), name="bn")
    getattr(mx.sym, ending)(x).save("net")


def onnx_file(ending):
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("Gemm", ["flat", "matrix"], ["fc"]),
        helper.make_node("BatchNormalization", ["fc", *["ones"] * 4], ["bn"]),
        helper.make_node(ending, ["bn"], ["y"]),
    ]
    shapes = {"matrix": (4, 3), "ones": 3}
    weights = [numpy_helper.from_array(np.ones(shape, "f4"), name) for name, shape in shapes.items()]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *SHAPE])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 3])
    onnx.save(helper.make_model(helper.make_graph(nodes, "net", [x], [y], weights)), "net")


@pytest.mark.parametrize("definition", [PROTOTXT, CFG], ids=["prototxt", "cfg"])
def test_only_utf_8_is_read_and_the_remedy_works(definition):
    text = f"# 卷积层 café\n{definition}"
    for encoding in ("gbk", "utf-16", "utf-16-le"):
        Path("net").write_bytes(text.encode(encoding))
        with pytest.raises(zoo.ZooError, match=r"not text in the encoding UTF-8.*save it as UTF-8") as caught:
            zoo.import_model("net")
        assert "encoding=" not in str(caught.value)
    for encoding in ("utf-8", "utf-8-sig"):
        Path("net").write_bytes(text.encode(encoding))
        assert zoo.import_model("net").input_shape == SHAPE


@pytest.mark.parametrize(("limit", "message"), [(1, "pass the definition first"), (0, "is damaged")])
def test_other_bytes_are_not_just_taken_for_a_wrong_encoding(limit, message):
    Path("net.dat").write_bytes(np.linspace(0, limit, 99, dtype="f4").tobytes())
    with pytest.raises(zoo.ZooError, match=message):
        zoo.import_model("net.dat")


@pytest.mark.parametrize(
    ("write", "ending", "task"),
    [
        (caffe, "Softmax", "classification"),
        (caffe, "SoftmaxWithLoss", "classification"),
        (caffe, "ContrastiveLoss", "features"),
        (caffe, "", "features"),
        (darknet, "[softmax]", "classification"),
        (darknet, "", "features"),
        (mxnet, "SoftmaxOutput", "classification"),
        (mxnet, "softmax", "classification"),
        (mxnet, "BlockGrad", "features"),
        (onnx_file, "Softmax", "classification"),
        (onnx_file, "LogSoftmax", "classification"),
        (onnx_file, "Identity", "features"),
    ],
)
def test_a_softmax_tells_a_classifier_from_an_embedding_that_also_ends_in_batch_norm(write, ending, task):
    write(ending)
    model = zoo.import_model("net", input_shape=SHAPE)
    assert model.task == task
    assert len(model.classes) == (3 if task == "classification" else 0)
