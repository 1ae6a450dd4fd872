"""Rewrite a node for a newer opset, so that it means what it meant.

ONNX's own converter copies the weights, drops metadata, and needs shapes that a
dynamic model does not have. Most versions only admit more types; `_STEPS` has the others.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from narrowcast.errors import UnsupportedError
from narrowcast.formats import FLOAT32, DType, Format
from narrowcast.frontends.onnx.read.functions import domain_name
from narrowcast.frontends.onnx.read.reading import OLDEST_OPSET
from narrowcast.frontends.onnx.write.builder import Nodes
from narrowcast.frontends.onnx.write.element_types import type_code
from narrowcast.frontends.onnx.write.weights import Elements, rounded

NEWEST_TARGET = 22
"""Where convolutions and pools gain bf16. Only block formats need the steps after it."""

Amendment = Callable[["Upgrade"], None]
_STEPS: dict[int, dict[str, Amendment]] = defaultdict(dict)


@dataclass
class Upgrade:
    nodes: Nodes
    node: NodeProto
    dtype: DType = FLOAT32
    """The element type of the node's first input."""
    rank: int | None = None
    """The rank of its first input, if that is known."""
    _afterward: list[Callable[[], object]] = field(default_factory=list)

    def between(self, old: int, new: int) -> None:
        """Add the node, which is written for opset `old`, as it is written for opset `new`."""
        for opset in () if domain_name(self.node.domain) else range(old + 1, new + 1):
            if step := _STEPS[opset].get(self.node.op_type):
                step(self)
        self.nodes.written.append(self.node)
        for add in self._afterward:
            add()

    def follow(self, at: int, op: str, *others: str, **attributes: Any) -> None:
        """Pass an output through one more node, which takes over its name."""
        output, inner = self.node.output[at], self.nodes.names.fresh(self.node.output[at])
        self.node.output[at] = inner
        self._afterward.append(lambda: self.nodes.add(op, [inner, *others], output, **attributes))

    def pop(self, name: str, default: Any = None) -> Any:
        """Remove an attribute, and return its value."""
        for attribute in self.node.attribute:
            if attribute.name == name:
                value = helper.get_attribute_value(attribute)
                self.node.attribute.remove(attribute)
                return value
        return default

    def set(self, **attributes: Any) -> None:
        self.node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())

    def constant(self, values: Elements, role: str) -> str:
        return self.nodes.constant(values, f"{self.node.output[0]}_{role}")

    def give(self, at: int, name: str) -> None:
        self.node.input.extend([""] * (at + 1 - len(self.node.input)))
        self.node.input[at] = name

    def integers_to_input(self, name: str, at: int) -> None:
        if (value := self.pop(name)) is not None:
            self.give(at, self.constant(np.array(value, np.int64), name))

    def float_to_input(self, name: str, at: int) -> None:
        if (value := self.pop(name)) is not None:
            number, dtype = np.array(value, np.float32), self.dtype
            typed = rounded(number, dtype) if isinstance(dtype, Format) else number.astype(dtype)
            self.give(at, self.constant(typed, name))

    def refusal(self, reason: str) -> UnsupportedError:
        node = self.node
        return UnsupportedError(f"cannot raise the opset of {node.op_type} {node.name!r}: {reason}")


def add_upgraded(
    nodes: Nodes, op: str, x: str, opset: int, dtype: DType = FLOAT32, **attributes: Any
) -> str:
    """Add a node of one input that is given as the oldest opset has it, and return its output."""
    output = nodes.names.fresh(f"{x}_{op.lower()}")
    node = helper.make_node(op, [x], [output], nodes.names.fresh(f"{output}/{op}"), **attributes)
    Upgrade(nodes, node, dtype).between(OLDEST_OPSET, opset)
    return output


def _step(opset: int, operators: str) -> Callable[[Amendment], Amendment]:
    def register(step: Amendment) -> Amendment:
        _STEPS[opset].update(dict.fromkeys(operators.split(), step))
        return step

    return register


@_step(9, "BatchNormalization")
def _always_spatial(upgrade: Upgrade) -> None:
    if not upgrade.pop("spatial", 1):
        raise upgrade.refusal("later opsets have no statistics for each position")


@_step(9, "Upsample")
def _scales_as_input(upgrade: Upgrade) -> None:
    upgrade.give(1, upgrade.constant(np.array(upgrade.pop("scales"), np.float32), "scales"))


@_step(10, "Dropout")
def _mask_as_bool(upgrade: Upgrade) -> None:
    if any(upgrade.node.output[1:]):
        upgrade.follow(1, "Cast", to=type_code(upgrade.dtype))


@_step(10, "Slice")
def _bounds_as_inputs(upgrade: Upgrade) -> None:
    for at, name in enumerate(("starts", "ends", "axes"), 1):
        upgrade.integers_to_input(name, at)


@_step(10, "TopK")
def _count_as_input(upgrade: Upgrade) -> None:
    upgrade.give(1, upgrade.constant(np.array([upgrade.pop("k")], np.int64), "k"))


@_step(11, "Clip")
def _limits_as_inputs(upgrade: Upgrade) -> None:
    upgrade.float_to_input("min", 1)
    upgrade.float_to_input("max", 2)


@_step(11, "Pad")
def _pads_as_inputs(upgrade: Upgrade) -> None:
    upgrade.integers_to_input("pads", 1)
    upgrade.float_to_input("value", 2)


@_step(11, "Resize")
def _resize_by_direction(upgrade: Upgrade) -> None:
    """The nearest pixel was found by rounding up where an axis shrinks, and else down."""
    node, nodes, mode = upgrade.node, upgrade.nodes, upgrade.pop("mode", b"nearest")
    upgrade.set(mode=mode)
    if mode == b"nearest":
        (x, scales), one = node.input, upgrade.constant(np.ones((), np.float32), "one")
        region = upgrade.constant(np.zeros(0, np.float32), "roi")
        inputs = [x, region, nodes.add("Min", [scales, one])]
        node.input[0] = nodes.add(
            "Resize", inputs, coordinate_transformation_mode="asymmetric", nearest_mode="ceil"
        )
        node.input[1] = nodes.add("Max", [scales, one])
    _asymmetric_resize(upgrade)


@_step(11, "Upsample")
def _asymmetric_resize(upgrade: Upgrade) -> None:
    upgrade.node.op_type = "Resize"
    upgrade.give(2, upgrade.node.input[1])
    upgrade.give(1, upgrade.constant(np.zeros(0, np.float32), "roi"))
    upgrade.set(coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@_step(11, "Scatter")
def _scatter_elements(upgrade: Upgrade) -> None:
    upgrade.node.op_type = "ScatterElements"


@_step(12, "Dropout")
def _inference_dropout(upgrade: Upgrade) -> None:
    upgrade.pop("ratio")


@_step(13, "Squeeze Unsqueeze ReduceSum")
@_step(18, "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin")
@_step(18, "ReduceProd ReduceSumSquare")
def _axes_as_input(upgrade: Upgrade) -> None:
    upgrade.integers_to_input("axes", 1)


@_step(13, "Resize")
def _fewer_coordinate_modes(upgrade: Upgrade) -> None:
    """`tf_half_pixel_for_nn` is `half_pixel` plus a half, which two of the roundings can take up.

    Nothing later in ONNX stands for the rest, but every engine still reads the old name.
    """
    texts = {each.name: each for each in upgrade.node.attribute}
    coordinates, mode = texts.get("coordinate_transformation_mode"), texts.get("mode")
    if (
        coordinates
        and coordinates.s == b"tf_half_pixel_for_nn"
        and (not mode or mode.s == b"nearest")
    ):
        rounding = upgrade.pop("nearest_mode", b"round_prefer_floor")
        shifted = {b"floor": b"round_prefer_ceil", b"round_prefer_floor": b"ceil"}.get(rounding)
        if shifted:
            coordinates.s = b"half_pixel"
        upgrade.set(nearest_mode=shifted or rounding)


@_step(13, "Split")
def _sizes_as_input(upgrade: Upgrade) -> None:
    upgrade.integers_to_input("split", 1)


@_step(13, "Softmax LogSoftmax Hardmax")
def _along_one_axis(upgrade: Upgrade) -> None:
    """These worked on all the axes from `axis` on, as one."""
    node, nodes, axis = upgrade.node, upgrade.nodes, upgrade.pop("axis", 1)
    upgrade.set(axis=-1)
    if axis != -1 and axis + 1 != upgrade.rank:
        upgrade.follow(0, "Reshape", nodes.add("Shape", node.input))
        node.input[0] = nodes.add("Flatten", node.input, axis=axis)


@_step(16, "RoiAlign")
def _unshifted_regions(upgrade: Upgrade) -> None:
    upgrade.set(coordinate_transformation_mode="output_half_pixel")


@_step(18, "Split")
def _counted_split(upgrade: Upgrade) -> None:
    if not any(upgrade.node.input[1:]):
        upgrade.set(num_outputs=len(upgrade.node.output))


@_step(20, "DFT")
def _axis_as_input(upgrade: Upgrade) -> None:
    upgrade.give(2, upgrade.constant(np.array(upgrade.pop("axis", 1), np.int64), "axis"))


@_step(20, "GridSample")
def _modes_of_any_rank(upgrade: Upgrade) -> None:
    upgrade.set(mode=upgrade.pop("mode", b"linear").removeprefix(b"bi"))


@_step(21, "GroupNormalization")
def _weights_for_each_channel(upgrade: Upgrade) -> None:
    """It had a scale and a bias for each group."""
    node, nodes, groups = upgrade.node, upgrade.nodes, upgrade.pop("num_groups")
    upgrade.set(num_groups=groups)
    channels = nodes.add("Shape", node.input[:1], start=1, end=2)
    repeats = nodes.add("Div", [channels, upgrade.constant(np.array([groups], np.int64), "groups")])
    column = upgrade.constant(np.array([-1, 1], np.int64), "column")
    for at in (1, 2):
        spread = nodes.add("Expand", [nodes.add("Reshape", [node.input[at], column]), repeats])
        node.input[at] = nodes.add("Reshape", [spread, channels])


@_step(23, "QuantizeLinear")
def _wide_division(upgrade: Upgrade) -> None:
    """It would now divide in the type of its scale."""
    upgrade.set(precision=type_code(FLOAT32))
