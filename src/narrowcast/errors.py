"""The exceptions that narrowcast raises. Each is an `Error` and also the fitting built-in."""

import contextvars


class Error(Exception):
    """The base of every exception that narrowcast raises."""


refusals: contextvars.ContextVar[list[Error]] = contextvars.ContextVar("refusals")
"""While a function is traced, the errors so far that plain Python would not have raised."""


class ArgumentError(Error, ValueError):
    """An argument has the right type and an impossible value."""


class FormatError(Error, ValueError):
    """A format is impossible, or its name is unknown or ambiguous."""


class ShapeError(Error, ValueError):
    """Shapes do not fit together."""


class OperandTypeError(Error, TypeError):
    """A value has a type that the operation does not take."""


class IndexRangeError(Error, IndexError):
    """An index or an axis is out of range."""

    source: object = None
    """The operation that met it, if a program was running."""


class IntegerRangeError(Error, OverflowError):
    """A Python integer does not fit the integer type that it meets."""


class TraceError(Error, TypeError):
    """A traced value was used where only a concrete one can be."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        refusals.get([]).append(self)


class UnsupportedError(Error, NotImplementedError, TypeError):
    """A function, operator or option that narrowcast does not implement."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        refusals.get([]).append(self)


class ModelError(Error, ValueError):
    """An ONNX model is damaged or inconsistent."""


class LimitError(Error, ValueError):
    """A model is past one of the limits on its size."""


class FileError(Error, OSError):
    """A file cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file does not exist."""


class AllocationError(MemoryError, Error):
    """An array does not fit in memory."""

    # With the bases the other way round, Python refuses `__new__`, by which Dask unpickles errors.


class DeviceError(Error, RuntimeError):
    """A GPU is missing, cannot keep narrowcast's promises, or has failed."""


class DLPackError(Error, BufferError):
    """An array cannot pass to or from another library by DLPack."""


class CompilerError(Error, RuntimeError):
    """The compiler broke one of its own invariants. This is a bug in narrowcast."""


class ToleranceError(Error, ValueError):
    """`convert` or `compress` found no model that meets the tolerance, or the size."""


class ClusterError(Error, ConnectionError):
    """A Dask cluster cannot be reached, or cannot do the work."""
