import numpy as np
import onnxruntime
import torch

import zoo
from tests.support import noise, randomize
from zoo.card import Card
from zoo.graph import Graph, array_shapes


def bare_model(symbol, shape):
    """With arrays of no special value."""
    generator = np.random.default_rng(0)
    sizes = array_shapes(symbol, (1, *shape))[0]
    arrays = {
        name: generator.uniform(0.5 if name.endswith(("var", "gain")) else -1, 1, size)
        for name, size in sizes.items()
    }
    return zoo.Model(
        symbol, arrays, Card(name="net", input_shape=shape, classes=(), preprocess=zoo.Preprocess())
    )


def in_onnxruntime(path, *batches):
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    results = [session.run(None, {session.get_inputs()[0].name: batch})[0] for batch in batches]
    return results if len(results) > 1 else results[0]


def responsive(model):
    """With fresh weights, the images fade in a deep net until any translation would pass."""
    generator = np.random.default_rng(0)
    torch.manual_seed(0)
    for array in randomize(model).params.values():
        if array.ndim > 1:
            array[:] = generator.normal(0, np.sqrt(1.5 / array[0].size), array.shape)
    module = model.to_torch().train()
    for buffer in module.buffers():
        buffer.zero_()
    with torch.no_grad():
        module(torch.tensor(noise(model, 4)))
    for node in Graph(model.symbol).operators:
        for slot, least in ((3, 0), (4, 0.1)) if node.op == "BatchNorm" else ():
            name = node.input(slot).name
            model.params[name] = (
                module.get_buffer(name).numpy() / (1 - float(node.attrs.get("momentum", 0.9))) + least
            )
    return model
