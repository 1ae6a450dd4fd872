"""ONNX models."""

import os

import onnx

from narrowcast.support.float_mode import default_mode

with default_mode():  # Modules compute constants as they load.
    from narrowcast.backends.registry import check_device
    from narrowcast.errors import ModelError, OperandTypeError
    from narrowcast.frontends.onnx.backend import Backend
    from narrowcast.frontends.onnx.model import Model
    from narrowcast.frontends.onnx.read.files import copy_model, read_model
    from narrowcast.frontends.onnx.read.source_graph import SourceGraph

__all__ = ["Backend", "Model", "load"]


def load(source: str | os.PathLike[str] | onnx.ModelProto, *, device: str | None = None) -> Model:
    """Load a model from a path, a `ModelProto`, or `hf://owner/repository/path`.

    It is compiled when it is called, once for each set of input shapes. The model's own file is
    not needed afterward. External data is mapped into memory, so its files must not be overwritten
    in place while the model is in use.
    """
    device = device and check_device(device)
    if isinstance(source, onnx.ModelProto):
        return Model(SourceGraph(*copy_model(source)), device)
    if not isinstance(source, str | os.PathLike):
        raise OperandTypeError(f"expected a path or a ModelProto; got {type(source).__name__}")
    proto, external = read_model(source)
    try:
        return Model(SourceGraph(proto, external), device)
    except ModelError as error:
        raise ModelError(f"{source} is damaged: {error}") from None
