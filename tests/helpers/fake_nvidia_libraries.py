"""cuBLAS, cuBLASLt and cuDNN in NumPy, as their manuals describe them, on host addresses.

They replace the functions of NVIDIA's real bindings, so every enum and attribute type is the real
one, and each call is first checked against the signature of the function that it replaces. What a
manual forbids fails an assertion.
"""

import ctypes
import itertools
import re
from collections import namedtuple
from functools import cache
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import tools
from nvidia_table import admits

from narrowcast.backends.gpu.cuda import cublas, cudnn
from narrowcast.backends.gpu.cuda import libraries as vendor

TYPES = {
    "CUDA_R_8F_E4M3": ml_dtypes.float8_e4m3fn,
    "CUDA_R_8F_E5M2": ml_dtypes.float8_e5m2,
    "CUDA_R_16BF": ml_dtypes.bfloat16,
    "CUDA_R_16F": np.float16,
    "CUDA_R_32F": np.float32,
    "CUDA_R_64F": np.float64,
    "CUDA_R_8I": np.int8,
    "CUDA_R_32I": np.int32,
    "BFLOAT16": ml_dtypes.bfloat16,
    "HALF": np.float16,
    "FLOAT": np.float32,
    "DOUBLE": np.float64,
}
SCALES = {"16F": np.float16, "32F": np.float32, "64F": np.float64, "32I": np.int32}
RANGES = {"int": range(-(2**31), 2**31), "size_t": range(2**64), "uint64_t": range(2**64)}

Call = namedtuple("Call", "engine compute arrays")


def memory(address, dtype, shape=(), strides=()):
    dtype = np.dtype(dtype)
    assert address % dtype.itemsize == 0
    assert min(strides, default=0) >= 0
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    data = (ctypes.c_char * (span * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, data, strides=[x * dtype.itemsize for x in strides])


def column_major(address, dtype, rows, columns, leading, step, count):
    assert leading >= max(1, rows)
    return memory(address, dtype, (count, rows, columns), (step, 1, leading))


def multiply(alpha, a, b, beta, c, scale):
    assert a.shape[2] == b.shape[1]
    assert c.shape == (*a.shape[:2], b.shape[2])
    assert memory(beta, scale) == 0, "nothing has written C yet"
    assert len(c) == 1 or c.strides[0] >= c.strides[2] * c.shape[2], "results overlap"
    c[...] = float(memory(alpha, scale)) * (a.astype(float) @ b.astype(float))


class Libraries:
    """`calls` has each routine that ran. With `refusal` set, routines raise it."""

    def __init__(self, monkeypatch, capability):
        self.nvmath, self.cudnn = tools.module("nvmath"), tools.module("cudnn")
        self.cublas, self.lt = self.nvmath.bindings.cublas, self.nvmath.bindings.cublasLt
        self.capability, self.calls, self.refusal = capability, [], None
        self.objects, self._numbers = {}, itertools.count(1)
        self.algorithms, self.cudnn_version, self.rounds_twice = 1, 92900, False

        # The handles that were made of these stand-ins go with them.
        for module, name in [
            (cublas, "open_cublas"),
            (cublas, "open_cublas_lt"),
            (cudnn, "open_cudnn"),
            (vendor, "absence"),
        ]:
            monkeypatch.setattr(module, name, cache(getattr(module, name).__wrapped__))
        fresh = {
            "cuBLAS": cublas.open_cublas,
            "cuBLASLt": cublas.open_cublas_lt,
            "cuDNN": cudnn.open_cudnn,
        }
        for name, opening in fresh.items():
            monkeypatch.setitem(vendor.ENGINES, name, vendor.ENGINES[name]._replace(open=opening))

        def replace(module, **functions):
            for name, function in functions.items():
                monkeypatch.setattr(module, name, checked(getattr(module, name), function))

        replace(
            self.cublas,
            create=self._new,
            set_stream=lambda handle, stream: self.objects[handle].update(stream=stream),
            set_math_mode=lambda handle, mode: self.objects[handle].update(math=mode),
            gemm_strided_batched_ex=self._gemm,
        )
        replace(
            self.lt,
            create=self._new,
            matmul_desc_create=lambda compute, scale: self._new(compute=compute, scale=scale),
            matrix_layout_create=lambda *layout: self._new(layout=layout),
            matmul_preference_create=self._new,
            matmul_algo_get_heuristic=self._heuristic,
            matmul=self._lt_matmul,
        )
        for kind, attributes, types in [
            ("matmul_desc", "MatmulDesc", {"TRANSA": "i4", "TRANSB": "i4"}),
            ("matrix_layout", "MatrixLayout", {"BATCH_COUNT": "i4", "STRIDED_BATCH_OFFSET": "i8"}),
            ("matmul_preference", "MatmulPreference", {"MAX_WORKSPACE_BYTES": "u8"}),
        ]:
            setter = self._setter(getattr(self.lt, f"{attributes}Attribute"), types)
            replace(
                self.lt, **{f"{kind}_set_attribute": setter, f"{kind}_destroy": self.objects.pop}
            )

        monkeypatch.setattr(self.cudnn, "create_handle", object)
        monkeypatch.setattr(self.cudnn, "backend_version", lambda: self.cudnn_version)
        monkeypatch.setattr(self.cudnn, "pygraph", convolving_graph(self))
        load = (pathfinder := tools.module("cuda.pathfinder")).load_nvidia_dynamic_lib
        monkeypatch.setattr(
            pathfinder,
            "load_nvidia_dynamic_lib",
            lambda name: SimpleNamespace(abs_path=None) if name == "cudart" else load(name),
        )

    def begin(self, engine, arrays, compute, *bias):
        if self.refusal:
            raise self.refusal
        assert admits(engine, *(x.dtype.name for x in arrays), compute, self.capability)
        self.calls.append(Call(engine, compute, [*arrays[:2], *bias, arrays[2]]))

    def _new(self, **fields):
        self.objects[number := next(self._numbers)] = fields
        return number

    def _setter(self, attributes, types):
        def set_attribute(descriptor, attribute, address, size):
            name = attributes(attribute).name
            value = memory(address, types.get(name, "u4"))
            assert size == value.itemsize
            self.objects[descriptor][name] = int(value)

        return set_attribute

    def _dtype(self, code):
        return TYPES[self.nvmath.CudaDataType(code).name]

    def _compute(self, code):
        return self.cublas.ComputeType(code).name.removeprefix("COMPUTE_")

    def _gemm(self, handle, transa, transb, m, n, k, alpha, *rest):
        (a, b), (beta, *c), (count, compute, algorithm) = (
            (rest[:4], rest[4:8]),
            rest[8:13],
            rest[13:],
        )
        assert self.objects[handle]["math"] == 16, "partial sums in the compute type, and no TF32"
        assert algorithm == -1
        assert min(m, n, k, count) > 0
        compute = self._compute(compute)
        if compute == "32I":
            assert all(x % 4 == 0 for address, _, *apart in (a, b) for x in (address, *apart))

        def operand(address, code, leading, step, transposed, rows, columns):
            stored = (columns, rows) if transposed else (rows, columns)
            matrix = column_major(address, self._dtype(code), *stored, leading, step, count)
            return matrix.mT if transposed else matrix

        a, b, c = operand(*a, transa, m, k), operand(*b, transb, k, n), operand(*c, False, m, n)
        self.begin("cuBLAS", [a, b, c], compute)
        multiply(alpha, a, b, beta, c, SCALES[compute[:3]])

    def _heuristic(self, handle, product, a, b, c, d, preference, wanted, results, found):
        preference = self.objects[preference]
        assert preference["REDUCTION_SCHEME_MASK"] == 2, "only in the compute type"
        alignments = [preference.get(f"MIN_ALIGNMENT_{x}_BYTES", 256) for x in "ABCD"]
        result = memory(results, np.uint64, (12,), (1,))
        result[0], result[8] = (
            self._new(alignments=alignments),
            preference["MAX_WORKSPACE_BYTES"] >> 15,
        )
        self.objects[int(result[0])]["workspace"] = int(result[8])
        memory(found, np.int32)[...] = min(wanted, self.algorithms)

    def _lt_matmul(self, handle, product, alpha, a, a_layout, b, b_layout, beta, *rest):
        c, c_layout, d, d_layout, algorithm, workspace, workspace_bytes, _ = rest
        product, algorithm = self.objects[product], self.objects[int(memory(algorithm, np.uint64))]
        assert (product["TRANSA"], product["TRANSB"]) == (1, 0), "fp8 needs A transposed and B not"
        assert workspace % 256 == 0
        assert workspace_bytes >= algorithm["workspace"]

        def operand(address, layout, alignment):
            layout = self.objects[layout]
            code, rows, columns, leading = layout["layout"]
            dtype, step = np.dtype(self._dtype(code)), layout.get("STRIDED_BATCH_OFFSET", 0)
            assert address % max(alignment, 16) == 0
            assert all(x * dtype.itemsize % 16 == 0 for x in (rows, leading, step))
            count = layout.get("BATCH_COUNT", 1)
            return column_major(address, dtype, rows, columns, leading, step, count)

        layouts = a_layout, b_layout, c_layout, d_layout
        a, b, c, d = map(operand, (a, b, c, d), layouts, algorithm["alignments"])
        assert len(a) == len(b) == len(c) == len(d)
        self.begin("cuBLASLt", [a, b, d], self._compute(product["compute"]))
        multiply(alpha, a.mT, b, beta, d, self._dtype(product["scale"]))


def in_memory_of(driver, monkeypatch):
    """Stand-ins under the stand-in driver. They work at once, when its queue has emptied."""
    prepare = vendor.prepare
    monkeypatch.setattr(vendor, "prepare", lambda *args: driver.idle()(prepare(*args)))
    return Libraries(monkeypatch, 90)


def checked(real, fake):
    """`fake`, for arguments that the real function's C types can hold."""
    parameters = re.match(r"\w+\((.*)\)", real.__doc__)[1]
    types = [each.rpartition(" ")[0] for each in parameters.split(", ") if each]

    def call(*arguments):
        for argument, type_ in zip(arguments, types, strict=True):
            assert isinstance(argument, int)
            assert int(argument) in RANGES.get(type_, range(-(2**63), 2**63))
        return fake(*arguments)

    return call


def convolving_graph(libraries):
    """The front end's own graph class, with NumPy in the place of the cuDNN library."""
    real = libraries.cudnn.pygraph

    class Graph(real):
        barred, phase, added = (), -1, None

        def _advance(self, phase):
            assert self.phase == phase - 1
            self.phase = phase

        def validate(self):
            self._advance(0)

        def build_operation_graph(self):
            self._advance(1)

        def create_execution_plans(self, heuristics):
            self._advance(2)

        def deselect_numeric_notes(self, notes):
            assert self.phase == 2, "a filter applies to the plans that exist"
            self.barred = {note.name for note in notes}

        def check_support(self):
            self._advance(3)
            if not libraries.algorithms:
                raise libraries.cudnn.cudnnGraphNotSupportedError("no engine supports the graph")

        def build_plans(self):
            self._advance(4)

        def get_workspace_size(self):
            return 100

        def conv_fprop(self, **arguments):
            self.arguments, self.result = arguments, super().conv_fprop(**arguments)
            self.inferred = list(self.result.dim)
            return self.result

        def bias(self, *, input, bias):
            assert input is self.result and input.is_virtual
            assert self.context.intermediate_data_type.name == "FLOAT"
            assert bias.dim == [1, self.inferred[1], *[1] * (len(bias.dim) - 2)]
            self.added, self.result = bias, super().bias(input=input, bias=bias)
            return self.result

        def execute(self, addresses, workspace, handle):
            assert self.phase == 4
            assert self.barred >= {"NONDETERMINISTIC", "REDUCED_PRECISION_REDUCTION"}
            assert self.barred >= {"DOWN_CONVERT_INPUTS", "FFT", "WINOGRAD"}
            assert self.result.dim == self.inferred
            assert not self.result.is_virtual
            tensors = self.arguments["image"], self.arguments["weight"], self.result
            tensors += (self.added,) if self.added else ()
            assert all(addresses[x] % 16 == 0 and min(x.stride) > 0 for x in tensors)
            x, w, y, *bias = (
                memory(addresses[x], TYPES[x.data_type.name], x.dim, x.stride) for x in tensors
            )
            compute = {"FLOAT": "32F", "DOUBLE": "64F"}[self.context.compute_data_type.name]
            if x.dtype == np.float32 and "TENSOR_CORE" not in self.barred:
                compute = "TF32"
            libraries.begin("cuDNN", [x, w, y], compute, *bias)
            assert x.ndim in (4, 5)
            settings = (self.arguments[name] for name in ("padding", "stride", "dilation"))
            sums = correlate(x.astype(float), w.astype(float), y.shape, *settings)
            sums = sums.astype(y.dtype).astype(float) if libraries.rounds_twice else sums
            y[...] = sums + bias[0].astype(float) if bias else sums

    return Graph


def correlate(x, w, shape, padding, stride, dilation):
    x = np.pad(x, [(0, 0), (0, 0), *((width, width) for width in padding)])
    groups, total = x.shape[1] // w.shape[1], np.zeros(shape)
    for tap in np.ndindex(w.shape[2:]):
        picks = [
            slice(at * apart, at * apart + (count - 1) * step + 1, step)
            for at, apart, count, step in zip(tap, dilation, shape[2:], stride, strict=True)
        ]
        seen = x[..., *picks].reshape(len(x), groups, w.shape[1], -1)
        total += (w[..., *tap].reshape(groups, -1, w.shape[1]) @ seen).reshape(shape)
    return total
