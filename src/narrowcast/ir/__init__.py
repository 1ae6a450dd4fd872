"""The intermediate representation: an immutable graph of strict primitives."""

from narrowcast.ir.contraction import Windows
from narrowcast.ir.graph import (
    Composite,
    Constant,
    Graph,
    Node,
    Shape,
    Source,
    TensorType,
    Trait,
    ancestors,
    depends_on_sizes,
)
from narrowcast.ir.mode import Mode, current_mode, math_mode
from narrowcast.ir.outline import Block, Outline, Step
from narrowcast.ir.primitives import (
    ARITHMETIC,
    BUNDLES,
    ELEMENTWISE,
    VIEWS,
    constant,
    index_error,
    is_widening,
    make,
    placeholder,
    results,
    subgraphs,
)
from narrowcast.ir.printer import print_graph
from narrowcast.ir.rewrite import Rewritten, replay, retyped, rewrite, with_subgraphs
from narrowcast.ir.verify import verify

__all__ = [
    "ARITHMETIC",
    "BUNDLES",
    "ELEMENTWISE",
    "VIEWS",
    "Block",
    "Composite",
    "Constant",
    "Graph",
    "Mode",
    "Node",
    "Outline",
    "Rewritten",
    "Shape",
    "Source",
    "Step",
    "TensorType",
    "Trait",
    "Windows",
    "ancestors",
    "constant",
    "current_mode",
    "depends_on_sizes",
    "index_error",
    "is_widening",
    "make",
    "math_mode",
    "placeholder",
    "print_graph",
    "replay",
    "results",
    "retyped",
    "rewrite",
    "subgraphs",
    "verify",
    "with_subgraphs",
]
