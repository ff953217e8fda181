"""A fitted model as an ONNX graph from raw columns to predictions. It needs the extra `onnx`."""
