"""The ONNX operators, by family. Importing a module adds its operators to the table."""

from narrowcast.importer.operators import elementwise, layers, reductions, shapes

__all__ = ["elementwise", "layers", "reductions", "shapes"]
