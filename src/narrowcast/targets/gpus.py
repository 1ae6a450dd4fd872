"""The GPU targets. A thread is the unit of work, so a vector is only a wide memory access."""

from dataclasses import replace

from narrowcast.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from narrowcast.targets.matrices import mfma, mma_sync
from narrowcast.targets.target import Target

_GPU = Target(
    name="spirv",
    triple="spirv64-unknown-unknown",
    cpu="",
    features="",
    vector_bytes=16,
    tile_rows=8,
    interleave=1,
    has_fma=True,
    native_formats=(FLOAT32,),
    control_register=None,
    propagates_nan=False,
    dialect="spirv",
)


_E4M3, _E5M2 = Format(4, 3, specials="fn"), Format(5, 2)

_PTX_VERSIONS = {75: 63, 80: 70, 86: 71, 87: 74, 88: 90, 89: 81, 90: 78}
_PTX_VERSIONS |= {100: 86, 103: 88, 110: 90, 120: 87, 121: 88}
"""The oldest PTX that has the card and its instructions, so that the oldest driver loads it."""

_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
"""For a block. Every other card has at least 99."""

_UNITS = {80: "a100", 89: "ada", 90: "h100", 100: "b200"}
"""From each capability on. That is a guess for the cards between, which the probe checks."""
_AMD_UNITS = {"90a": "mi200", "942": "mi300"}

_AMD_CARDS = """
    90a 942 950 1010 1011 1012 1013 1030 1031 1032 1033 1034 1035 1036
    1100 1101 1102 1103 1150 1151 1152 1153 1200 1201 1250 1251
"""


def _nvidia(capability: int) -> Target:
    halves = (FLOAT16, BFLOAT16) if capability >= 80 else (FLOAT16,)
    units = [unit for first, unit in _UNITS.items() if first <= capability]
    return replace(
        _GPU,
        name=f"sm_{capability}",
        triple="nvptx64-nvidia-cuda",
        cpu=f"sm_{capability}",
        features=f"+ptx{_PTX_VERSIONS[capability]}",
        native_formats=(FLOAT32, *halves),
        native_from_float64=halves if capability >= 90 else (FLOAT16,),
        # Before sm_90, bfloat16 has only fma. LLVM adds with a factor of 1 and multiplies with an
        # addend of -0, which changes no bit.
        native_arithmetic=halves,
        saturating_formats=(_E4M3, _E5M2) if capability >= 89 else (),
        dialect="ptx",
        capability=capability,
        matrix_instructions=mma_sync(units[-1]) if units else (),
        shared_bytes=_SHARED_KIB.get(capability, 99) * 2**10,
        feeds_matrices=capability >= 80,
    )


def _amd(number: str) -> Target:
    """The fp8 conversions stay out: their results depend on a register that the driver sets."""
    halves = (FLOAT16, BFLOAT16) if number in ("950", "1250", "1251") else (FLOAT16,)
    return replace(
        _GPU,
        name=f"gfx{number}",
        triple="amdgcn-amd-amdhsa",
        cpu=f"gfx{number}",
        native_formats=(FLOAT32, *halves),
        # LLVM 22 would merge a product into `v_fma_mixlo_f16`, which turns -0 into +0, and a
        # reciprocal into `v_rcp_f16`, which is an approximation.
        fences_conversions=True,
        dialect="amdgpu",
        matrix_instructions=mfma(_AMD_UNITS[number]) if number in _AMD_UNITS else (),
        shared_bytes=2**16,
    )


GPUS = (*map(_nvidia, _PTX_VERSIONS), *map(_amd, _AMD_CARDS.split()), _GPU)
