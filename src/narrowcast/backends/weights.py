"""The weight store: what a program derives from its constants, computed once.

A weight is known by the expression that makes it, so every shape and keep set of a model shares
the same rounded and packed arrays. An entry lasts as long as an executable uses it.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from narrowcast.backends.device import Device, DeviceData
from narrowcast.formats import Data
from narrowcast.ir import Graph, Node, ancestors
from narrowcast.schedule.access import Buffer, Panels
from narrowcast.support.memory import allocate, release_pages


class WeightStore:
    def __init__(self) -> None:
        self._arrays: WeakValueDictionary[object, Any] = WeakValueDictionary()

    def __len__(self) -> int:
        return len(self._arrays)

    def fetch(self, buffer: Buffer, evaluate: Callable[[Graph], Data]) -> Data:
        """The contents of a weight buffer. `evaluate` runs a graph that has no inputs."""
        node = buffer.weight
        assert node is not None
        key = (_expression_key(node), buffer.panels)
        array: Data | None = self._arrays.get(key)
        if array is None:
            array = node["value"].data if node.op == "const" else evaluate(Graph((), (node,)))
            if buffer.panels:
                unpacked, array = array, _pack(array, buffer.panels)
                release_pages(unpacked)  # The program reads the panels instead.
            self._arrays[key] = array
        return array

    def fetch_on(
        self, device: Device, buffer: Buffer, evaluate: Callable[[Graph], Data]
    ) -> DeviceData:
        """The same in a GPU's memory. The host's copy is not kept for it."""
        assert buffer.weight is not None
        key = (_expression_key(buffer.weight), device)
        data: DeviceData | None = self._arrays.get(key)
        if data is None:
            dense = np.ascontiguousarray(self.fetch(buffer, evaluate))
            data = self._arrays[key] = DeviceData.upload(device, dense)
        return data


def _expression_key(root: Node) -> object:
    positions = {node: position for position, node in enumerate(ancestors([root]))}
    return tuple(node.key(tuple(positions[x] for x in node.inputs)) for node in positions)


def _pack(weight: Data, panels: Panels) -> Data:
    """Rearrange codes so that each panel of a product is contiguous. They stay narrow."""
    matrix = np.lib.stride_tricks.as_strided(
        weight.reshape(-1)[panels.offset :],
        panels.shape,
        [stride * weight.itemsize for stride in panels.strides],
    )
    if panels.bits:
        matrix = _in_words(matrix, panels.bits)
    (depth, columns), width = matrix.shape, panels.width
    packed, _ = allocate((-(-columns // width), depth, width), matrix.dtype)
    full, rest = divmod(columns, width)
    packed[:full] = matrix[:, : full * width].reshape(depth, full, width).swapaxes(0, 1)
    packed[full:] = np.pad(matrix[:, full * width :], [(0, 0), (0, width - rest)])
    return packed.reshape(-1).view(np.uint8) if panels.bits else packed


def _in_words(codes: Data, bits: int) -> Data:
    """A matrix of codes, one to a byte, as the words that `Panels.bits` describes."""
    columns = np.ascontiguousarray(codes.T).view("<u4")
    fields = columns.reshape(len(columns), -1, 8 // bits)
    mask = np.uint32((2**bits - 1) * 0x01010101)
    words = fields[..., 0] & mask
    for field in range(1, 8 // bits):
        words |= (fields[..., field] & mask) << np.uint32(field * bits)
    return np.asarray(words.T)
