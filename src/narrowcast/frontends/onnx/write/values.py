"""Write each value in every form that its readers want, right where it is defined.

So there is one cast for each value and type, and every subgraph that reads the value sees it.
"""

from functools import partial

import numpy as np
from onnx import NodeProto, helper

from narrowcast.formats import BFLOAT16, FLOAT32, FLOAT64, DType, Format
from narrowcast.formats.blocks import BlockFormat
from narrowcast.frontends.onnx.read.functions import UnusedNames
from narrowcast.frontends.onnx.read.nodes import ABSENT, Name
from narrowcast.frontends.onnx.write.blocks import BlockWriter
from narrowcast.frontends.onnx.write.builder import Initializers, Nodes
from narrowcast.frontends.onnx.write.element_types import local_name, type_code
from narrowcast.frontends.onnx.write.forms import ValueForm, ValueForms
from narrowcast.frontends.onnx.write.proto_graph import SMALL
from narrowcast.frontends.onnx.write.storage import Recoding
from narrowcast.frontends.onnx.write.upgrades import add_upgraded
from narrowcast.frontends.onnx.write.weights import (
    Elements,
    codes_of,
    lifted,
    numpy_type,
    rounded,
    tensor_of,
)

_PLAIN = (ValueForm.DECLARED, ValueForm.ROUNDED, ValueForm.CLAMPED, ValueForm.LIFTED)
"""The forms in which a constant can be stored."""


class ValueWriter:
    def __init__(self, forms: ValueForms, names: UnusedNames, initializers: Initializers) -> None:
        self._forms, self._names, self._initializers = forms, names, initializers
        self._written: dict[Name, dict[ValueForm, str]] = {ABSENT: dict.fromkeys(ValueForm, "")}
        self._in_blocks: dict[tuple[Name, int], str] = {}
        self._interface = {*forms.original.main.body.outputs, *forms.original.defaults}

    def read(self, name: Name, form: ValueForm) -> str:
        known = self._written[name]
        return next(iter(known.values())) if form == ValueForm.ANY else known[form]

    def dtype(self, name: Name, form: ValueForm) -> DType:
        """The element type of a value in a form. For a sequence it has no meaning."""
        declared = self._forms.original.types.element(name)
        is_declared = self._forms.form_of(name, form) == ValueForm.DECLARED
        return declared if is_declared and declared is not None else self._forms.fmt

    def types_of(self, name: Name) -> dict[str, DType]:
        """Each name under which a value is written, with its element type."""
        return {x: self.dtype(name, form) for form, x in self._written.get(name, {}).items()}

    def is_stored_narrow(self, name: Name) -> bool:
        """Whether a weight that is listed as an input has changed its type."""
        return ValueForm.DECLARED not in self._written[name]

    def reserve(self, name: Name, form: ValueForm) -> str:
        """The name under which a node gives a value: its own, unless an output needs that."""
        if name == ABSENT:
            return ""
        return self._name(name, self._forms.form_of(name, form))

    def derive(self, nodes: Nodes, name: Name) -> None:
        """Add the forms that are wanted of a value, and that it was not given in."""
        wanted, written = self._forms.wanted.get(name, set()), self._written[name]
        for form in _PLAIN:
            if form in wanted and form not in written:
                source = self.read(name, ValueForm.ANY)
                if form in (ValueForm.CLAMPED, ValueForm.LIFTED):
                    source = self._limited(nodes, name, source, form)
                to = type_code(self.dtype(name, form))
                nodes.add("Cast", [source], self._name(name, form), to=to)
        if name in self._forms.codings:
            written[ValueForm.QUANTIZED] = self._quantized(nodes, name)

    def literal(self, nodes: Nodes, name: Name, origin: NodeProto | None = None) -> None:
        """Store a constant. `origin` is its Constant node, if it had one."""
        wanted, self._written[name] = self._forms.wanted.get(name, set()), {}
        if not (wanted or name in self._interface):
            return
        original, size = self._forms.original, self._forms.constants.size(name)
        known = [form for form in _PLAIN if form in wanted]
        # The other forms of a weight, or of an input, are made from it as the model runs.
        is_stored_once = len(known) > 1 and (size > SMALL or name in original.defaults)
        has_no_form = not known and wanted != {ValueForm.QUANTIZED}
        if name in original.settings or is_stored_once or has_no_form:
            known = [ValueForm.DECLARED]
        for form in known:
            self._store(nodes, name, form, origin)
        self.derive(nodes, name)

    def _store(self, nodes: Nodes, name: Name, form: ValueForm, origin: NodeProto | None) -> None:
        values, convert = self._forms.constants.value(name), self.conversion(form)
        is_first, stored = not self._written[name], self._name(name, form)
        # A subgraph keeps its small constants: shape inference does not look for them outside.
        if values.size <= SMALL and is_first and (origin or not isinstance(name, str)):
            label = origin.name if origin else self._names.fresh(f"{stored}/Constant")
            value = tensor_of(convert(values))
            nodes.written.append(helper.make_node("Constant", [], [stored], label, value=value))
        else:  # A subgraph's weight moves to the main graph, where its name may be taken.
            stored = stored if isinstance(name, str) else self._names.fresh(stored)
            is_shared = name not in self._interface
            written = self._initializers.add(values, stored, convert, is_shared=is_shared)
            self._written[name][form] = written

    def conversion(self, form: ValueForm) -> Recoding:
        """How a constant is brought into a form."""
        if form == ValueForm.DECLARED:
            return np.asarray
        if form == ValueForm.LIFTED:
            return partial(lifted, fmt=self._forms.fmt)
        return partial(rounded, fmt=self._forms.fmt, clamp=form == ValueForm.CLAMPED)

    def _name(self, name: Name, form: ValueForm) -> str:
        written = self._written.setdefault(name, {})
        is_output = name in self._forms.original.main.body.outputs
        has_own_name = form == ValueForm.DECLARED if is_output else not written
        if has_own_name:
            written[form] = local_name(name)
        else:
            written[form] = self._names.fresh(f"{local_name(name)}_{self.dtype(name, form)}")
        return written[form]

    def _limited(self, nodes: Nodes, name: Name, source: str, form: ValueForm) -> str:
        """Clamp or lift at run time what is also read wide, or is not stored at all."""
        forms, dtype = self._forms, self.dtype(name, ValueForm.DECLARED)
        if dtype == BFLOAT16:  # It cannot hold the limits.
            source, dtype = nodes.add("Cast", [source], to=type_code(FLOAT32)), FLOAT32

        def clipped(x: str, limit: float, least: float | None = None) -> str:
            return add_upgraded(
                nodes, "Clip", x, forms.opset, dtype, min=least or -limit, max=limit
            )

        if form == ValueForm.LIFTED:
            return clipped(source, forms.fmt.max, forms.fmt.smallest_positive)
        if not forms.constants.extremes(name).has_infinity:
            return clipped(source, forms.fmt.max)
        small = source
        if dtype == FLOAT64:  # An old Clip's limits are float32, so bring all but Inf within them.
            small = nodes.add("Mul", [source, nodes.constant(np.array(2.0**-900), "shrink")])
        # An Inf stays. This term is +0 for all else, and needs no operator that old opsets lack.
        excess = nodes.add("Sub", [clipped(small, FLOAT32.max), small])
        return nodes.add("Sub", [clipped(source, forms.fmt.max), excess])

    def in_blocks(self, nodes: Nodes, name: Name, fmt: BlockFormat, axis: int) -> str:
        """A factor in float32, after a trip through blocks. It is in the main graph."""
        if (name, axis) not in self._in_blocks:
            forms, blocks = self._forms, BlockWriter(fmt, nodes, self._initializers)
            if forms.constants.is_fixed(name):
                values = rounded(forms.constants.value(name), forms.fmt, clamp=True)
                written = blocks.weight(values, axis, local_name(name))
            else:
                source = self.widened(nodes, self.read(name, forms.rounding_of(name)))
                written = blocks.activation(source, axis)
            self._in_blocks[name, axis] = written
        return self._in_blocks[name, axis]

    def widened(self, nodes: Nodes, narrow: str) -> str:
        is_wide = not narrow or self._forms.fmt == FLOAT32
        return narrow if is_wide else nodes.add("Cast", [narrow], to=type_code(FLOAT32))

    def _quantized(self, nodes: Nodes, name: Name) -> str:
        forms, text = self._forms, local_name(name)
        edge = forms.codings[name]
        assert isinstance(edge.codes, Format) and edge.scale is not None

        def stored(values: Elements, suffix: str, convert: Recoding = np.asarray) -> str:
            return self._initializers.add(values, self._names.fresh(f"{text}_{suffix}"), convert)

        def cast(x: str, to: DType) -> str:
            return x if forms.dequantized == forms.fmt else nodes.add("Cast", [x], to=type_code(to))

        dtype = numpy_type(forms.dequantized)
        zero = np.zeros((), edge.codes.dtype)
        grid = [stored(np.array(edge.scale, dtype), "scale"), stored(zero, "zero_point")]
        if not forms.constants.is_fixed(name):
            source = cast(self.read(name, forms.rounding_of(name)), forms.dequantized)
            # This Min changes nothing. Where QuantizeLinear directly follows a layer, onnxruntime
            # takes the codes for integers: it drops a Relu, and rounds a bias to their steps.
            source = nodes.add("Min", [source, stored(np.array(np.inf, dtype), "limit")])
            coded = nodes.add("QuantizeLinear", [source, *grid], self._names.fresh(f"{text}_codes"))
        else:
            coding = partial(codes_of, scale=edge.scale, fmt=edge.fmt, codes=edge.codes)
            coded = stored(forms.constants.value(name), "codes", coding)
        result = self._names.fresh(f"{text}_quantized")
        return cast(nodes.add("DequantizeLinear", [coded, *grid], result), forms.fmt)
