"""NVIDIA's instructions for narrow formats, as the PTX manual describes them, for the host to run.

`modelled` replaces each in a module's text with a call of a model. The models work on float64
values and share no method with the legalizer:

- `.rn` rounds the exact result to nearest, with ties to even, and subnormals are kept.
- A NaN result is the canonical one, whose bits are all set but the sign.
- `.satfinite` gives the largest value, with its sign, for anything larger. NaN stays NaN.
- Of a pair of 8-bit results, that of the first operand is in the upper byte.
"""

import re
from typing import NamedTuple


class Layout(NamedTuple):
    mantissa: int
    bias: int
    sign: int
    largest: int
    """The code of the largest finite value. The next one is Inf, except in e4m3."""


LAYOUTS = {
    "half": Layout(10, 15, 0x8000, 0x7BFF),
    "bfloat": Layout(7, 127, 0x8000, 0x7F7F),
    "e4m3": Layout(3, 7, 0x80, 0x7E),
    "e5m2": Layout(2, 15, 0x80, 0x7B),
}


def _round(name, layout):
    """The code nearest to `x + rest`, where `rest` is too small to do more than break a tie."""
    limit = layout.largest + (layout.sign == 0x8000)
    return f"""
define internal i16 @model.round.{name}(double %x, double %rest) {{
  %size = call double @llvm.fabs.f64(double %x)
  %held = call double @llvm.minnum.f64(double %size, double 1.0e+60)
  %bits = bitcast double %held to i64
  %field = lshr i64 %bits, 52
  %binade = call i64 @llvm.smax.i64(i64 %field, i64 {1024 - layout.bias})
  %scale.field = sub i64 {2046 + layout.mantissa}, %binade
  %scale.bits = shl i64 %scale.field, 52
  %scale = bitcast i64 %scale.bits to double
  %exact = fmul double %held, %scale
  %below = fptosi double %exact to i64
  %whole = sitofp i64 %below to double
  %fraction = fsub double %exact, %whole
  %sign = call double @llvm.copysign.f64(double 1.0, double %x)
  %outward = fmul double %rest, %sign
  %is.outside = fcmp ogt double %outward, 0.0
  %is.inexact = fcmp one double %outward, 0.0
  %is.odd = trunc i64 %below to i1
  %tie.rises = select i1 %is.inexact, i1 %is.outside, i1 %is.odd
  %is.tie = fcmp oeq double %fraction, 0.5
  %is.past = fcmp ogt double %fraction, 0.5
  %rises = select i1 %is.tie, i1 %tie.rises, i1 %is.past
  %rise = zext i1 %rises to i64
  %steps = add i64 %below, %rise
  %binades = sub i64 %binade, {1024 - layout.bias}
  %base = shl i64 %binades, {layout.mantissa}
  %unlimited = add i64 %base, %steps
  %limited = call i64 @llvm.smin.i64(i64 %unlimited, i64 {limit})
  %is.negative = fcmp olt double %sign, 0.0
  %top = select i1 %is.negative, i64 {layout.sign}, i64 0
  %signed = or i64 %limited, %top
  %is.nan = fcmp uno double %x, %x
  %code = select i1 %is.nan, i64 {layout.sign - 1}, i64 %signed
  %short = trunc i64 %code to i16
  ret i16 %short
}}"""


def _value(name, layout):
    infinity = -1 if name == "e4m3" else layout.largest + 1
    return f"""
define internal double @model.value.{name}(i16 %short) {{
  %code = zext i16 %short to i64
  %magnitude = and i64 %code, {layout.sign - 1}
  %field = lshr i64 %magnitude, {layout.mantissa}
  %binades = call i64 @llvm.usub.sat.i64(i64 %field, i64 1)
  %base = shl i64 %binades, {layout.mantissa}
  %steps = sub i64 %magnitude, %base
  %step.field = add i64 %binades, {1024 - layout.bias - layout.mantissa}
  %step.bits = shl i64 %step.field, 52
  %step = bitcast i64 %step.bits to double
  %count = sitofp i64 %steps to double
  %finite = fmul double %count, %step
  %is.infinite = icmp eq i64 %magnitude, {infinity}
  %special = select i1 %is.infinite, double 0x7FF0000000000000, double 0x7FF8000000000000
  %is.special = icmp ugt i64 %magnitude, {layout.largest}
  %size = select i1 %is.special, double %special, double %finite
  %top = and i64 %code, {layout.sign}
  %is.negative = icmp ne i64 %top, 0
  %negated = fneg double %size
  %value = select i1 %is.negative, double %negated, double %size
  ret double %value
}}"""


def _arithmetic(name):
    """Everything is an fma: a product of two 16-bit values is exact, and so is Knuth's two-sum."""
    one, minus_one = (0x3C00, 0xBC00) if name == "half" else (0x3F80, 0xBF80)
    forms = {
        "fadd": f"i16 %a, i16 {one}, i16 %b",
        "fsub": f"i16 %b, i16 {minus_one}, i16 %a",
        "fmul": "i16 %a, i16 %b, i16 32768",
    }
    binary = "".join(
        f"""
define internal i16 @model.{op}.{name}(i16 %a, i16 %b) {{
  %code = call i16 @model.fma.{name}({arguments})
  ret i16 %code
}}"""
        for op, arguments in forms.items()
    )
    return f"""{binary}
define internal i16 @model.fma.{name}(i16 %a.code, i16 %b.code, i16 %c.code) {{
  %a = call double @model.value.{name}(i16 %a.code)
  %b = call double @model.value.{name}(i16 %b.code)
  %c = call double @model.value.{name}(i16 %c.code)
  %product = fmul double %a, %b
  %sum = fadd double %product, %c
  %c.part = fsub double %sum, %product
  %product.part = fsub double %sum, %c.part
  %c.rest = fsub double %c, %c.part
  %product.rest = fsub double %product, %product.part
  %rest = fadd double %c.rest, %product.rest
  %code = call i16 @model.round.{name}(double %sum, double %rest)
  ret i16 %code
}}
define internal i16 @model.double.{name}(double %x) {{
  %code = call i16 @model.round.{name}(double %x, double 0.0)
  ret i16 %code
}}
define internal i16 @model.float.{name}(float %x) {{
  %wide = fpext float %x to double
  %code = call i16 @model.double.{name}(double %wide)
  ret i16 %code
}}"""


def _pairs(name):
    return f"""
define internal i16 @model.nvvm.ff.to.{name}x2.rn(float %a, float %b) {{
  %a.wide = fpext float %a to double
  %b.wide = fpext float %b to double
  %upper = call i16 @model.round.{name}(double %a.wide, double 0.0)
  %lower = call i16 @model.round.{name}(double %b.wide, double 0.0)
  %raised = shl i16 %upper, 8
  %pair = or i16 %raised, %lower
  ret i16 %pair
}}
define internal <2 x i16> @model.nvvm.{name}x2.to.f16x2.rn(i16 %pair) {{
  %upper = lshr i16 %pair, 8
  %upper.value = call double @model.value.{name}(i16 %upper)
  %lower.value = call double @model.value.{name}(i16 %pair)
  %upper.half = call i16 @model.double.half(double %upper.value)
  %lower.half = call i16 @model.double.half(double %lower.value)
  %first = insertelement <2 x i16> poison, i16 %lower.half, i32 0
  %both = insertelement <2 x i16> %first, i16 %upper.half, i32 1
  ret <2 x i16> %both
}}"""


_WIDEN_HALF = """
define internal float @model.fpext.half(i16 %code) {
  %value = call double @model.value.half(i16 %code)
  %single = fptrunc double %value to float
  %is.nan = fcmp uno float %single, %single
  %result = select i1 %is.nan, float 0x7FFFFFFFE0000000, float %single
  ret float %result
}"""

MODELS = "".join(
    [
        *(model(*item) for item in LAYOUTS.items() for model in (_round, _value)),
        *map(_arithmetic, ("half", "bfloat")),
        *map(_pairs, ("e4m3", "e5m2")),
        _WIDEN_HALF,
    ]
)

_TYPE = r"(?:<\d+ x )?(half|bfloat|float|double)>?"
_NARROW = r"(?:<\d+ x )?(half|bfloat)>?"
_INSTRUCTION = re.compile(r"  (%\S+) = (?=fptrunc|fpext|fadd|fsub|fmul|call .* @llvm\.fma)(.*)")


def modelled(text):
    """The same module with no 16-bit float type, and none of the instructions above."""
    changed = _INSTRUCTION.sub(lambda found: _replaced(*found.groups()) or found[0], text)
    changed = re.sub(r"^declare .*@llvm\.nvvm\.\S*e[45]m[23]x2.*$", "", changed, flags=re.MULTILINE)
    changed = re.sub(r"@llvm(\.nvvm\.\S*e[45]m[23]x2)", r"@model\1", changed)
    if changed == text:
        return text
    changed = changed.replace("half 0x0000000000000000", "i16 0")
    return re.sub(r"(?<=[ (])(half|bfloat)\b", "i16", changed) + MODELS + "\n"


def _replaced(result, instruction):
    """The lines that stand for one instruction, or None if the host can run it."""
    vector = re.search(r"<(\d+) x", instruction)
    lanes = int(vector[1]) if vector else 1
    if found := re.fullmatch(rf"fptrunc {_TYPE} (.*) to {_NARROW}", instruction):
        source, operand, name = found.groups()
        return _by_lane(result, "i16", f"{source}.{name}", source, [operand], lanes)
    if found := re.fullmatch(rf"fpext {_NARROW} (.*) to (?:<\d+ x )?float>?", instruction):
        return _by_lane(result, "float", f"fpext.{found[1]}", "i16", [found[2]], lanes)
    if found := re.match(rf"(fadd|fsub|fmul|call) {_NARROW} ", instruction):
        model = f"{found[1].replace('call', 'fma')}.{found[2]}"
        return _by_lane(result, "i16", model, "i16", re.findall(r"%\w+", instruction), lanes)
    return None


def _by_lane(result, returned, model, element, operands, lanes):
    def call(names):
        return f"call {returned} @model.{model}({', '.join(f'{element} {x}' for x in names)})"

    if lanes == 1:
        return f"  {result} = {call(operands)}"
    lines, vector = [], "poison"
    for lane in range(lanes):
        names = [f"{result}.{lane}.{number}" for number in range(len(operands))]
        for name, operand in zip(names, operands, strict=True):
            lines.append(f"{name} = extractelement <{lanes} x {element}> {operand}, i32 {lane}")
        lines.append(f"{result}.{lane}.lane = {call(names)}")
        filled = result if lane == lanes - 1 else f"{result}.{lane}"
        lines.append(
            f"{filled} = insertelement <{lanes} x {returned}> {vector}, "
            f"{returned} {result}.{lane}.lane, i32 {lane}"
        )
        vector = filled
    return "\n".join(f"  {line}" for line in lines)
