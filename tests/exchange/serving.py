"""Run an exported graph as a service would. It imports only NumPy and ONNX Runtime."""

import numpy as np
import onnxruntime


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def run(graph, columns):
    """From {input: its values, with None or NaN for a missing one} to {output: its array}."""
    feed = {}
    for given in graph.get_inputs():
        kind = {"string": object, "double": "f8", "float": "f4", "int64": "i8"}[given.type[7:-1]]
        cells = columns[given.name]
        if kind is object and len(given.shape) == 1:
            cells = ["" if cell is None or cell != cell else str(cell) for cell in cells]
        feed[given.name] = np.array(cells if isinstance(cells, np.ndarray) else list(cells), kind)
    names = [output.name for output in graph.get_outputs()]
    return dict(zip(names, graph.run(None, feed), strict=True))
