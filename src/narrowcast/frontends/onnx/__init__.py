"""ONNX: `read` makes graphs with the `operators`, and `write` makes narrowed files."""
