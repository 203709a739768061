import numpy as np
import onnxruntime

import zoo
from zoo.card import Card
from zoo.graph import array_shapes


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
