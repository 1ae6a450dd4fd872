"""Two ways to run StableHLO text, both from jaxlib, and neither sharing anything with narrowcast.

XLA's CPU client is a real compiler, but it flushes float32 and float64 subnormals and has no 6-bit
types. StableHLO's reference interpreter has neither limit, but is slow.
"""

import re

import ml_dtypes
import numpy as np
import tools
from bits import assert_same_bits, values_of

import narrowcast as nc

_E8M0 = "f8E8M0FNU"
"""Its results are read as codes, because the reference interpreter converts its NaN to Inf."""


def on_xla(text, arguments):
    jax = tools.module("jax")
    from jax.extend.backend import get_backend
    from jaxlib.xla_client import CompileOptions, DeviceList

    backend = get_backend("cpu")
    with jax.enable_x64(True):
        program = backend.compile_and_load(
            text, DeviceList((*backend.devices(),)), CompileOptions()
        )
        results = program.execute([jax.device_put(_passed(x)) for x in arguments])
        return [np.asarray(result) for result in results]


def on_reference(text, arguments):
    tools.module("jax")
    from jax.interpreters.mlir import make_ir_context
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    def attribute(array, tensor_type):
        if array.dtype == bool:
            return ir.DenseElementsAttr.get(array, type=tensor_type)
        return ir.Attribute.parse(f'dense<"0x{array.tobytes().hex()}"> : {tensor_type}')

    with make_ir_context(), ir.Location.unknown():
        original = ir.Module.parse(text)
        signature = original.body.operations[0].type
        given = list(map(attribute, map(_passed, arguments), signature.inputs))
        module = ir.Module.parse(_with_wide_results(text, signature))
        results = map(np.array, stablehlo.eval_module(module, given))
        pairs = zip(results, signature.results, strict=True)
        return [x.view(ml_dtypes.float8_e8m0fnu) if _E8M0 in str(old) else x for x, old in pairs]


def _with_wide_results(text, signature):
    """The bindings cannot read a narrow tensor, so a new `main` widens what the old one returns."""
    inputs, results = (list(map(str, types)) for types in (signature.inputs, signature.results))
    wide = [re.sub(r"i[24]>", "i8>", each.replace(_E8M0, "ui8")) for each in results]
    wide = [re.sub(r"b?f\d\w*>", "f64>", each) for each in wide]

    def names(letter, types):
        return [f"%{letter}{number}" for number in range(len(types))]

    def joined(*parts):
        return ", ".join(map(": ".join, zip(*parts, strict=True)))

    main = [
        f"func.func @main({joined(names('x', inputs), inputs)}) -> ({joined(wide)}) {{",
        f"{joined(names('y', results))} = func.call @narrow({joined(names('x', inputs))})",
        f": ({joined(inputs)}) -> ({joined(results)})",
        *(
            f"%z{number} = stablehlo.{'bitcast_' * (_E8M0 in old)}convert %y{number}"
            f" : ({old}) -> {new}"
            for number, (old, new) in enumerate(zip(results, wide, strict=True))
        ),
        f"func.return {joined(names('z', wide))} : {joined(wide)} }}",
    ]
    return text.replace("func.func public @main", "\n".join([*main, "func.func private @narrow"]))


def _passed(argument):
    """A format that StableHLO lacks is passed in its wide type, as `np.asarray` mostly gives it."""
    array = np.asarray(argument)
    return array.astype("f4") if array.dtype.name == "float8_e5m3fnu" else array


def without_tiny_values(argument):
    """With 0 for all that is so small that a product might be a float32 subnormal."""
    if not isinstance(argument.dtype, nc.Format):
        return argument
    values = values_of(argument)
    kept = np.where(abs(values) < 2.0**-40, np.copysign(0, values), values)
    return nc.asarray(kept, argument.dtype, device="reference")


def check(run, function, *arguments):
    """The text of `function`, which returns a tuple, gives the interpreter's bits."""
    arguments = [nc.asarray(x) for x in arguments]
    results = run(nc.jit(function).lower(*arguments).stablehlo, arguments)
    expected = nc.jit(function, device="reference")(*arguments)
    for number, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        if run is on_xla:
            assert actual.dtype == _passed(wanted).dtype
            actual, wanted = _flushed(actual), _flushed(wanted)
        assert_same_bits(actual, wanted, f"in result {number}")


@np.errstate(invalid="ignore")
def _flushed(array):
    array = _passed(array)
    values, smallest = values_of(array), np.finfo("f8" if array.dtype == "f8" else "f4").tiny
    return np.where(abs(values) < smallest, 0 * values, values) if values.dtype == "f8" else values
