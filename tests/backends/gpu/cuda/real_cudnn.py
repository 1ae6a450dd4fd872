"""Real cuDNN builds a plan for each of our convolutions, from a description of a card.

That needs no card, and computes nothing. Run as a script, with cuDNN's wheels on the paths, this
prints each problem that was refused, and then how many were built.
"""

import itertools
import json
import os
import sys
from functools import partial

import numpy as np
from backends.gpu.kernels.simulator import planned

import narrowcast as nc
from narrowcast.backends.gpu.cuda import cudnn as ours
from narrowcast.backends.gpu.cuda.calls import VendorCall

_COMMON = {
    "warpSize": 32,
    "maxSharedMemoryPerBlock": 49152,
    "oversizedSharedMemoryPerBlock": 0,
    "reservedSharedMemoryPerBlock": 1024,
    "maxRegistersPerSM": 65536,
    "regsPerBlock": 65536,
    "maxCtasPerSM": 32,
    "maxThreadsPerBlock": 1024,
    "maxThreadsPerSM": 2048,
    "maxBlockSize": [1024, 1024, 64],
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "totalGlobalMem": 80 * 2**30,
    "memoryBusWidth": 5120,
    "l2CacheSize": 40 * 2**20,
    "smClockRateKHz": 1_400_000,
    "memClockRateKHz": 1_600_000,
    "supportCoopLaunch": 1,
    "driverVer": 13000,
    **dict.fromkeys(("smCountOrigin", "pciDeviceId", "isTccDriver", "cudaDeviceId"), 0),
}
_OWN = ("deviceVer", "deviceName", "multiProcessorCount", "maxSharedMemoryPerBlockOptin")
CARDS = {80: (800, "NVIDIA A100", 108, 163 * 2**10), 90: (900, "NVIDIA H100", 132, 227 * 2**10)}

GEOMETRIES = [
    ((8, 64, 56, 56), (64, 64, 3, 3), {"padding": 1}),
    ((1, 3, 224, 224), (64, 3, 7, 7), {"padding": 3, "stride": 2}),
    ((4, 256, 14, 14), (1024, 256, 1, 1), {}),
    ((2, 32, 28, 28), (32, 1, 3, 3), {"padding": 1, "groups": 32}),
    ((3, 6, 9, 8), (4, 3, 2, 3), {"groups": 2, "dilation": (3, 2), "padding": 1}),
    ((2, 3, 5, 5), (4, 3, 2, 2), {"padding": ((0, 1), (1, 1))}),
    ((1, 80, 3000), (384, 80, 3), {"padding": 1}),
    ((2, 2, 4, 5, 6), (3, 2, 2, 1, 3), {"padding": (1, 0, 1), "stride": (1, 2, 1)}),
]
KINDS = [
    *((fmt, "default", has_bias) for fmt in ("bf16", "f16") for has_bias in (False, True)),
    *(("f32", "default", False), ("f32", "fast:tf32", False), ("f64", "default", False)),
]


def call_for(geometry, kind, capability):
    (image, filters, options), (fmt, mode, has_bias) = geometry, kind

    def layer(x, w, bias):
        if not has_bias:
            return nc.conv(x, w, **options)
        total = nc.conv(x, w, **options, dtype="f32")
        return (total + bias.reshape(-1, *[1] * (x.ndim - 2)).astype("f32")).astype(fmt)

    arguments = [nc.asarray(np.zeros(shape, "f"), fmt) for shape in (image, filters, filters[:1])]
    with nc.math_mode(mode):
        steps = planned(layer, *arguments, target=f"sm_{capability}")[1].steps
    (call,) = (step for step in steps if isinstance(step, VendorCall))
    assert (call.plan.engine, len(call.operands)) == ("cuDNN", 3 + has_bias)
    return call


def main(capability):
    with ours._own_runtime():
        import cudnn

    facts = json.dumps(_COMMON | dict(zip(_OWN, CARDS[capability], strict=True)))
    card = {"device_property": cudnn.create_device_properties(facts), "sm_version": capability}
    cudnn.pygraph, cudnn.create_handle = partial(cudnn.pygraph, **card), lambda: None
    built = 0
    for geometry, kind in itertools.product(GEOMETRIES, KINDS):
        try:
            ours.prepare_cudnn(None, call_for(geometry, kind, capability))
            built += 1
        except cudnn.cudnnGraphNotSupportedError:
            print("refused:", geometry, kind)
    with open("/proc/self/maps") as maps:
        assert "libcudart.so.12" not in maps.read()
    assert "CUDNN_FRONTEND_CUDART_LIB_NAME" not in os.environ
    print(built, "built")


if __name__ == "__main__":
    main(int(sys.argv[1]))
