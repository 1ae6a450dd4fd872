"""A trial of a convolution with a bias, since cuDNN does not say whether an engine rounds twice.

Each sum has one term, (16 + e)^2, which no 16-bit format holds. The bias is the negative of that
once it is rounded. So one rounding leaves e^2, and two leave zero.
"""

import math

import numpy as np

from narrowcast.backends.device import Device, DeviceData, Launcher
from narrowcast.backends.gpu.cuda.calls import Geometry, VendorCall
from narrowcast.formats import Format


def rounds_once(device: Device, call: VendorCall, launch: Launcher) -> bool:
    geometry, fmt = call.problem, call.plan.result
    assert isinstance(geometry, Geometry) and isinstance(fmt, Format)
    factor = (fmt.bias + 4 << fmt.mantissa_bits) + 1
    rounded = (fmt.bias + 8 << fmt.mantissa_bits) + 2
    filters = np.zeros(geometry.filters, fmt.storage)
    centre = np.ravel_multi_index([size // 2 for size in filters.shape[2:]], filters.shape[2:])
    filters.reshape(len(filters), -1)[:, centre] = factor
    image = np.full(geometry.image, factor, fmt.storage)
    bias = np.full(len(filters), 1 << fmt.magnitude_bits | rounded, fmt.storage)
    operands = [DeviceData.upload(device, x) for x in (filters, image, bias)]
    result = DeviceData.empty(device, geometry.result, fmt.storage)
    launch([x.memory.address for x in (*operands, result)])
    first_plane = np.empty(math.prod(geometry.result[2:]), fmt.storage)
    device.download(first_plane, result.memory, 0)
    return bool((first_plane % 2**fmt.magnitude_bits).all())
