"""Exporting networks to ONNX, quantizing them, and building TensorRT engines."""
