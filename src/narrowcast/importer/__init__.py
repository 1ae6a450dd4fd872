"""From ONNX to a graph. Each operator is one small function that calls the library."""
