"""The deployed ONNX graph: operator schemas, shape inference, FLOP counts and the model file."""
