"""A stand-in for NVIDIA's driver, under the real cuda-bindings: `pytest -p fake_cuda -m gpu`.

It is a libcuda.so.1 whose functions are those of `Driver`, and it is strict where the real one
would merely be wrong now and then. Work waits in the queue until something synchronises. Fresh
memory holds rubbish, the host cannot touch it, and every call needs a current context. Kernels
run in the simulator, from the kernel that their PTX was made of.
"""

import ctypes
import itertools
import mmap
import subprocess
import tempfile
import threading
import traceback
from collections import Counter
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

import numpy as np
import pytest
from backends.gpu.kernels import simulator

from narrowcast.backends.gpu import backend as gpu
from narrowcast.backends.gpu.schedule.kernels import launch_shared_bytes

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, INVALID_PTX = 1, 2, 201, 218
INVALID_HANDLE, NOT_FOUND, ILLEGAL_ADDRESS, UNKNOWN = 400, 500, 700, 999
MEMORY_BYTES = 2**30
LEGACY_STREAM = 1

_SHIM = """
int (*resolve)(const char *, void **);
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *found) {
    return resolve(name, function);
}
"""
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (c_void_p, c_size_t, c_int)


class Failure(Exception):
    pass


def require(condition, status):
    if not condition:
        raise Failure(status)


def put(address, kind, value):
    kind.from_address(address).value = value


def takes(*parameters, needs_context=True):
    def declare(function):
        function.signature = ctypes.CFUNCTYPE(c_int, *parameters)
        function.needs_context = needs_context
        return function

    return declare


class Driver:
    """Two cards, which share an address space, as real ones do."""

    def __init__(self):
        self.capabilities = [(9, 0), (7, 5)]
        self.calls, self.failing = Counter(), {}
        self.queue, self.blocks, self.modules, self.events, self.waits = [], {}, {}, {}, []
        self.kernels, self.shared_limits, self.version = {}, {}, 13000
        self._threads, self._handles, self._callbacks = threading.local(), itertools.count(64), []
        self._mapping = mmap.mmap(-1, MEMORY_BYTES)
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
        self._lock = threading.RLock()
        _mprotect(self._base, MEMORY_BYTES, 0)

    def resolve(self, name, place):
        function, address = getattr(self, name.decode(), None), None
        if function:
            self._callbacks.append(function.signature(self._guarded(function)))
            address = ctypes.cast(self._callbacks[-1], c_void_p).value
        put(place, c_void_p, address)
        return 0

    def _guarded(self, function):
        def call(*arguments):
            self.calls[function.__name__] += 1
            try:
                require(function.__name__ not in self.failing, self.failing.get(function.__name__))
                require(self.contexts or not function.needs_context, INVALID_CONTEXT)
                with self._lock:
                    function(*arguments)
            except Failure as failure:
                return failure.args[0]
            except Exception:
                traceback.print_exc()
                return UNKNOWN
            return 0

        return call

    @property
    def contexts(self):
        return vars(self._threads).setdefault("contexts", [])

    @contextmanager
    def idle(self):
        """Finish the queue, and open the memory meanwhile."""
        _mprotect(self._base, MEMORY_BYTES, mmap.PROT_READ | mmap.PROT_WRITE)
        try:
            while self.queue:
                self.queue.pop(0)()
            yield
        finally:
            _mprotect(self._base, MEMORY_BYTES, 0)

    def _require_inside(self, address, nbytes):
        inside = (start <= address <= start + size - nbytes for start, size in self.blocks.items())
        require(nbytes and any(inside), INVALID_VALUE)

    @takes(c_uint, needs_context=False)
    def cuInit(self, flags):
        require(not flags, INVALID_VALUE)

    @takes(c_void_p, needs_context=False)
    def cuDriverGetVersion(self, version):
        put(version, c_int, self.version)

    @takes(c_void_p, needs_context=False)
    def cuDeviceGetCount(self, count):
        put(count, c_int, len(self.capabilities))

    @takes(c_void_p, c_int, needs_context=False)
    def cuDeviceGet(self, card, ordinal):
        put(card, c_int, ordinal)

    @takes(c_void_p, c_int, c_int, needs_context=False)
    def cuDeviceGetName(self, name, length, card):
        put(name, ctypes.c_char * length, b"No such card")

    @takes(c_void_p, c_int, c_int, needs_context=False)
    def cuDeviceGetAttribute(self, value, attribute, card):
        require(attribute in (75, 76), INVALID_VALUE)
        put(value, c_int, self.capabilities[card][attribute - 75])

    @takes(c_void_p, c_int, needs_context=False)
    def cuDeviceTotalMem(self, nbytes, card):
        put(nbytes, c_size_t, MEMORY_BYTES)

    @takes(c_void_p, c_int, needs_context=False)
    def cuDevicePrimaryCtxRetain(self, context, card):
        put(context, c_void_p, 16 + card)

    @takes(c_void_p, needs_context=False)
    def cuCtxGetCurrent(self, context):
        put(context, c_void_p, self.contexts[-1] if self.contexts else None)

    @takes(c_void_p, needs_context=False)
    def cuCtxPushCurrent(self, context):
        require(context - 16 in range(len(self.capabilities)), INVALID_CONTEXT)
        self.contexts.append(context)

    @takes(c_void_p)
    def cuCtxPopCurrent(self, context):
        put(context, c_void_p, self.contexts.pop())

    @takes()
    def cuCtxSynchronize(self):
        with self.idle():
            pass

    @takes(c_void_p)
    def cuStreamSynchronize(self, stream):
        require(stream == LEGACY_STREAM, INVALID_HANDLE)
        self.cuCtxSynchronize()

    @takes(c_void_p, c_size_t)
    def cuMemAlloc(self, place, nbytes):
        require(nbytes, INVALID_VALUE)
        start = self._base
        for other, size in sorted(self.blocks.items()):
            if other - start >= nbytes:
                break
            start = other + -(-size // 256) * 256
        require(start + nbytes <= self._base + MEMORY_BYTES, OUT_OF_MEMORY)
        self.blocks[start] = nbytes
        self.queue.append(lambda: ctypes.memset(start, 0xA5, min(nbytes, 2**20)))
        put(place, c_void_p, start)

    @takes(c_void_p)
    def cuMemFree(self, address):
        require(not self.queue, ILLEGAL_ADDRESS)
        require(self.blocks.pop(address, None), INVALID_VALUE)

    @takes(c_void_p, c_void_p, c_size_t)
    def cuMemcpyHtoD(self, destination, source, nbytes):
        self._require_inside(destination, nbytes)
        with self.idle():
            ctypes.memmove(destination, source, nbytes)

    @takes(c_void_p, c_void_p, c_size_t)
    def cuMemcpyDtoH(self, destination, source, nbytes):
        self._require_inside(source, nbytes)
        with self.idle():
            ctypes.memmove(destination, source, nbytes)

    @takes(c_void_p, c_void_p, c_size_t, c_void_p)
    def cuMemcpyDtoDAsync(self, destination, source, nbytes, stream):
        require(stream == LEGACY_STREAM, INVALID_HANDLE)
        require(abs(destination - source) >= nbytes, INVALID_VALUE)
        self._require_inside(destination, nbytes)
        self._require_inside(source, nbytes)
        self.queue.append(lambda: ctypes.memmove(destination, source, nbytes))

    @takes(c_void_p, c_char_p, c_uint, c_void_p, c_void_p)
    def cuModuleLoadDataEx(self, module, image, count, names, values):
        pairs = (c_int * count).from_address(names), (c_size_t * count).from_address(values)
        options = dict(zip(*pairs, strict=True))
        major, minor = self.capabilities[self.contexts[-1] - 16]
        if f".target sm_{major}{minor}\n".encode() not in image:
            put(options[5], ctypes.c_char * options[6], b"ptxas fatal: Missing .target directive")
            raise Failure(INVALID_PTX)
        handle = next(self._handles)
        self.modules[handle] = self.contexts[-1], image
        put(module, c_void_p, handle)

    @takes(c_void_p, c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        require(b".entry %s(" % name in self.modules[module][1], NOT_FOUND)
        put(function, c_void_p, module)

    @takes(c_void_p, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        """Attribute 8 is the most dynamic shared memory. An H100 has 227 KiB for a block."""
        require(function in self.modules and attribute == 8 and value <= 227 * 2**10, INVALID_VALUE)
        self.shared_limits[function] = value

    @takes(c_void_p)
    def cuModuleUnload(self, module):
        require(not self.queue, ILLEGAL_ADDRESS)
        require(self.modules.pop(module, None), INVALID_HANDLE)

    @takes(c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)
    def cuLaunchKernel(self, function, *rest):
        grid, *grid_yz, block, block_y, block_z, shared, stream, parameters, extra = rest
        context, image = self.modules[function]
        require(context == self.contexts[-1] and stream == LEGACY_STREAM, INVALID_HANDLE)
        require((*grid_yz, block_y, block_z, extra) == (1, 1, 1, 1, None), INVALID_VALUE)
        require(shared <= self.shared_limits.get(function, 48 * 2**10), INVALID_VALUE)
        require(shared >= launch_shared_bytes(self.kernels[image][0]), ILLEGAL_ADDRESS)
        require(grid and 0 < block <= 1024, INVALID_VALUE)
        count = image.split(b".entry")[1].split(b")")[0].count(b".param ")
        places = (c_void_p * count).from_address(parameters)
        words = [ctypes.c_int64.from_address(place).value for place in places]
        self.queue.append(lambda: self._simulate(image, grid, block, np.array(words, np.int64)))

    def _simulate(self, image, grid, block, words):
        """The kernel may touch what is allocated now. The simulator's own tests look for races."""
        library, _, shared = simulator._loaded(*self.kernels[image], None)
        blocks = [(start, size, size, simulator.STATUS, 0) for start, size in self.blocks.items()]
        regions = np.array([*shared, *blocks], np.int64)
        launch = (library["enter"], words.ctypes.data, grid, block)
        fault = simulator._machine()(*launch, regions.ctypes.data, len(regions))
        require(not fault, ILLEGAL_ADDRESS)

    @takes(c_void_p, c_uint)
    def cuEventCreate(self, event, flags):
        handle = next(self._handles)
        self.events[handle] = None
        put(event, c_void_p, handle)

    @takes(c_void_p, c_void_p)
    def cuEventRecord(self, event, stream):
        require(event in self.events, INVALID_HANDLE)
        self.events[event] = stream

    @takes(c_void_p, c_void_p, c_uint)
    def cuStreamWaitEvent(self, stream, event, flags):
        self.waits.append((stream, self.events[event]))

    @takes(c_void_p)
    def cuEventDestroy(self, event):
        del self.events[event]

    @takes(c_void_p, c_uint)
    def cuStreamCreate(self, stream, flags):
        put(stream, c_void_p, next(self._handles))


def pytest_configure(config):
    """Once a library of this name is in the process, cuda-bindings looks no further."""
    config.fake_driver = driver = Driver()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so.1")
        command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", path]
        subprocess.run(command, input=_SHIM, text=True, check=True)
        driver.library = ctypes.CDLL(path)
    driver.resolver = ctypes.CFUNCTYPE(c_int, c_char_p, c_void_p)(driver.resolve)
    c_void_p.in_dll(driver.library, "resolve").value = ctypes.cast(driver.resolver, c_void_p).value


@pytest.fixture(scope="session", autouse=True)
def simulated_kernels(pytestconfig):
    compile_kernel = gpu.compile_kernel

    def compiled(kernel, target):
        kernels = pytestconfig.fake_driver.kernels
        code = b"%s// %d\n" % (compile_kernel(kernel, target), len(kernels))  # Two may be alike.
        kernels[code] = kernel, target
        return code

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "compile_kernel", compiled)
        yield
