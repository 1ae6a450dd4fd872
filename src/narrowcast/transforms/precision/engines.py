"""The engines that run written files: one record of facts for each.

A record claims more precision than one rounding after each operation only where the engine was seen
to have it, and less wherever the engine is free to. So a doubt never turns a failure into a pass.
"""

from dataclasses import dataclass, replace
from typing import Literal

from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.formats import BFLOAT16, FLOAT16, Format
from narrowcast.formats.format import TF32
from narrowcast.formats.units import MatrixUnit

PatternKind = Literal["layer norm", "RMS norm", "inverse root", "scaled product"]
"""An inverse root is an RMS norm that divides 1 by its root, and multiplies by that."""


@dataclass(frozen=True)
class Engine:
    name: str
    """Also the heading of its column in the table of the operators that it loads."""
    caveat: str
    """How far a verdict for it can be trusted, as a sentence."""
    widens: Format | None = None
    """A format that it computes in float32, and does not round to between such operations."""
    native: frozenset[str] = frozenset()
    """The operators for which it does have kernels in that format."""
    widens_lone_kernels: bool = False
    """Whether one of those works in float32 too, if all its neighbours do."""
    fuses: frozenset[tuple[PatternKind, Format]] = frozenset()
    """The written-out layers that it runs as one kernel, with float32 inside."""
    factors: Format | None = None
    """What it rounds the float32 factors of a product to."""
    accumulator: Format | None = None
    """Products of this format may add up in it too, unless casts to float32 surround them."""
    unit: MatrixUnit | None = None
    """The matrix unit to assume where that matters, unless a card is named."""
    has_packed_kernels: bool = False
    """Whether it has `MatMulNBits` and its like. Otherwise it reads `DequantizeLinear`."""
    rounds_activations: bool = False
    """Whether it rounds what packed weights multiply to int8, in the weights' blocks."""
    runs_block_operands: bool = False
    """Whether it runs `QuantizeLinear` by blocks of 8-bit codes, with scales that are computed."""

    def __str__(self) -> str:
        return self.name

    def check_card(self, unit: MatrixUnit) -> None:
        if not (self.unit and unit.card.lowest_in_f16 is not None):
            raise UnsupportedError(f"expected a card that {self} runs on, or none; got {unit}")

    @property
    def unoptimised(self) -> "Engine":
        """As it computes where its optimiser finds nothing, which a user cannot rule out."""
        return replace(self, widens_lone_kernels=False, fuses=frozenset())


COARSEST_UNIT = MatrixUnit("a100")
"""Of NVIDIA's units that take f16, bf16 and tf32, it rounds most often and keeps fewest bits."""

BYTES_SETTING = "accuracy_level"
"""The attribute by which an operation allows an engine to round its activations to int8."""

KERNEL_BLOCKS = (16, 32, 64, 128, 256)
"""The sizes of block for which onnxruntime has kernels."""

_CPU_KERNELS_IN_F16 = """
    Attention BitCast Celu Clip Compress Concat ConstantOfShape DequantizeLinear Expand Flatten
    Gather GatherBlockQuantized GatherElements GatherND GroupQueryAttention If IsInf IsNaN
    LayerNormalization Loop MatMulNBits Max Min Mod QuantizeLinear RMSNormalization Reshape
    ReverseSequence RotaryEmbedding Round Scan Scatter ScatterElements ScatterND Shape Shrink Sign
    SimplifiedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization Slice Split
    Squeeze TensorScatter Transpose Unsqueeze
"""

ONNXRUNTIME_CPU = Engine(
    "onnxruntime-cpu",
    "That is for x86-64, and says nothing of a GPU or of Arm, which compute in float16 itself.",
    widens=FLOAT16,
    native=frozenset(_CPU_KERNELS_IN_F16.split()),
    widens_lone_kernels=True,
    has_packed_kernels=True,
    rounds_activations=True,
    runs_block_operands=True,
)

ONNXRUNTIME_CUDA = Engine(
    "onnxruntime-cuda",
    "Its fusions were seen as it loads a model; its arithmetic was read, and never run.",
    # Its fused GELU and SiLU are not among these, since they compute in 16 bits, step by step.
    fuses=frozenset(
        [
            ("layer norm", FLOAT16),
            ("layer norm", BFLOAT16),
            ("RMS norm", FLOAT16),
            ("RMS norm", BFLOAT16),
            ("inverse root", FLOAT16),
            ("scaled product", FLOAT16),
            ("scaled product", BFLOAT16),
        ]
    ),
    factors=TF32,
    unit=COARSEST_UNIT,
    has_packed_kernels=True,
)

TENSORRT = Engine(
    "tensorrt",
    "That is the least that it promises of a strongly typed network; it was read, and never run.",
    factors=TF32,
    accumulator=FLOAT16,
    unit=COARSEST_UNIT,
)

NO_ENGINE = Engine("a named card", "", unit=COARSEST_UNIT)
"""It rounds after each operation, as a verdict assumes unless it names an engine."""

ENGINES = {engine.name: engine for engine in (ONNXRUNTIME_CPU, ONNXRUNTIME_CUDA, TENSORRT)}


def engine_named(name: str | None) -> Engine | None:
    if name is not None and not (isinstance(name, str) and name in ENGINES):
        raise ArgumentError(f"expected an engine among {', '.join(ENGINES)}; got {name!r}")
    return None if name is None else ENGINES[name]
