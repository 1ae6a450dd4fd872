"""A target is a record of facts about a machine. It holds no code."""

from dataclasses import dataclass
from typing import Literal

from narrowcast.formats import Format
from narrowcast.targets.matrices import MatrixInstruction


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    features: str
    """LLVM's feature string. LLVM ends the process on a name that it does not know."""
    vector_bytes: int
    tile_rows: int
    """The height of a product's register tile, which is two vectors wide."""
    interleave: int
    """How many vectors of a long elementwise kernel its registers can hold at once."""
    has_fma: bool
    native_formats: tuple[Format, ...]
    """Formats below float64 that the hardware rounds to with exactly our bits: float32, and those
    that it converts to and from float32. Any other format is rounded by the general methods."""
    control_register: Literal["mxcsr", "fpcr", "fpscr", "fcsr"] | None
    unrolled_steps: int = 1
    """How many steps of a register tile one trip of its loop takes."""
    propagates_nan: bool = True
    """Whether a NaN result is an operand's NaN or the plain quiet one, and never has new bits."""
    native_from_float64: tuple[Format, ...] = ()
    """Native formats that one instruction also reaches from float64, with one rounding."""
    native_arithmetic: tuple[Format, ...] = ()
    """Native 16-bit formats whose own add, subtract, multiply and fma round once."""
    saturating_formats: tuple[Format, ...] = ()
    """8-bit formats that NVIDIA's instructions convert in pairs. They always saturate."""
    fences_conversions: bool = False
    """Whether LLVM must be kept from merging a conversion with the operation before it."""
    abi: str = ""
    """LLVM's name for the calling convention, where the triple leaves it open."""
    code_model: Literal["small", "medium"] = "small"
    extends_to: int = 0
    """The width to which its C ABI extends a narrower integer, by that integer's own sign."""
    sign_extends_words: bool = False
    """Whether its C ABI sign-extends every 32-bit integer, even an unsigned one."""
    multiplies_pairs: bool = False
    """Whether one instruction adds two bfloat16 products to each float32 of a vector."""
    multiplies_matrices: bool = False
    """Whether it has Arm's `bfmmla`."""
    multiplies_bytes: bool = False
    """Whether it has x86's multiplications of bytes and of 16-bit words that add neighbours."""
    dialect: Literal["ptx", "amdgpu", "spirv"] | None = None
    """Set for a GPU: how its kernels name their threads, barriers and memories."""
    capability: int = 0
    """An NVIDIA card's compute capability, such as 90."""
    matrix_instructions: tuple[MatrixInstruction, ...] = ()
    """A GPU's, in order of preference."""
    shared_bytes: int = 2**15
    """The most shared memory that a block may ask for."""
    feeds_matrices: bool = False
    """Whether it has NVIDIA's `cp.async`, which fills shared memory without using registers, and
    `ldmatrix`, which reads whole fragments from there."""
