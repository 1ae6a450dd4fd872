"""What a front end gives the analyses: a `Program`, its `Writer` for `convert`, and its `Packer`.

Nothing outside `frontends/` knows what kind of thing a user's program is.
"""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from narrowcast.errors import ArgumentError, OperandTypeError
from narrowcast.formats import Data, Format
from narrowcast.formats.weights import PackedWeight, WeightFormat
from narrowcast.ir import Graph, Outline
from narrowcast.trace import Stored
from narrowcast.trace.tree import Structure
from narrowcast.transforms.homogeneity import Freedom
from narrowcast.transforms.precision.engines import Engine
from narrowcast.transforms.precision.grouping import Grouping
from narrowcast.transforms.precision.narrowing import Narrowing
from narrowcast.transforms.precision.recipe import Precision

FRONT_ENDS = {
    "narrowcast.frontends.onnx.model.Model": "narrowcast.frontends.onnx.program:ModelProgram",
    "torch.nn.modules.module.Module": "narrowcast.frontends.torch.program:ModuleProgram",
    "builtins.object": "narrowcast.frontends.numpy.program:FunctionProgram",
}
"""For the class of a user's program, its `Program`. Both go by name, so neither is imported."""

Value = TypeVar("Value")


def program_of(original: Any) -> Program:
    classes = (f"{each.__module__}.{each.__qualname__}" for each in type(original).__mro__)
    name = next(FRONT_ENDS[each] for each in classes if each in FRONT_ENDS)
    front_end: Callable[[Any], Program] = pkgutil.resolve_name(name)
    return front_end(original)


class Evaluator(Protocol[Value]):
    """A way to run graphs, on values that may be more than arrays."""

    def given(self, array: Stored) -> Value: ...

    def array(self, value: Value) -> Stored:
        """The array that decides shapes and branches."""

    def run(self, graph: Graph, arguments: list[Value]) -> list[Value]: ...


class Bound(NamedTuple):
    """A program with one sample."""

    outline: Outline
    inputs: Mapping[Hashable, Stored]
    """What the sample gives each of the outline's inputs."""
    run: Callable[[Evaluator[Any]], list[Any]]
    """Gives the outputs, flat."""
    structure: Structure
    """How they nest."""
    has_drawn: bool = False
    """Whether tracing took numbers from a generator, so that another trace would differ."""


class Trainable(NamedTuple):
    """A program with one sample, as one graph in which what is learned is among the inputs."""

    graph: Graph
    arguments: Sequence[Stored]
    learned: Mapping[str, int]
    """The positions of those inputs, by name."""
    structure: Structure
    """How the outputs nest."""


class Program(ABC):
    """Samples go in, and outputs come out. It pickles if the user's own object does."""

    original: Any
    """What the user holds."""
    output_names: Sequence[str] | None = None
    """If they are known before it has run."""
    has_writer = False
    has_packer = False
    packs_weights = True
    """Whether calling it holds a second copy of its weights."""

    @abstractmethod
    def __call__(self, sample: Any) -> Any: ...

    @abstractmethod
    def is_sample(self, inputs: Any) -> bool:
        """Whether an iterable is one sample, rather than several."""

    @abstractmethod
    def feeds(self, sample: Any) -> Mapping[str, Any]:
        """A sample's arrays by name."""

    @abstractmethod
    def bound(self, sample: Any) -> Bound: ...

    @abstractmethod
    def narrowed(self, narrowing: Narrowing) -> Program: ...

    def typed_for(self, narrowing: Narrowing | None) -> Program:
        """The program whose graphs `narrowing` applies to. Its code may branch on the format."""
        if narrowing and narrowing.autocast:
            given = type(self.original).__name__
            raise ArgumentError(f"expected a torch.nn.Module with autocast=True; got {given}")
        return self

    def trainable(self, sample: Any) -> Trainable:
        given = type(self.original).__name__
        raise OperandTypeError(
            f"expected a function or a torch.nn.Module with gradients=True; got {given}"
        )

    def unnarrowed(self) -> tuple[Program, Narrowing | None]:
        """The program before the last `narrowed`, and what that was asked, if it remembers."""
        return self, None

    def declared_formats(self) -> Mapping[int, Sequence[Format]] | None:
        """Of each operation that computes, if some may be missing from a sample's graphs."""
        return None

    def grouping(self, engine: Engine, narrowing: Narrowing | None) -> Grouping:
        """How an engine would run it. Refuses a format in which that does not compute."""
        given = type(self.original).__name__
        raise OperandTypeError(
            f"expected a model from narrowcast.onnx.load for {engine}; got {given}"
        )

    def exposing(self, names: Sequence[str]) -> Program:
        """The program whose bound runs give these values, if it has names for inner ones."""
        return self

    def writer(self, narrowing: Narrowing, engine: Engine | None) -> Writer:
        given = type(self.original).__name__
        raise OperandTypeError(
            f"expected a model from narrowcast.onnx.load, or a torch.nn.Module; got {given}"
        )

    def packer(self, engine: Engine | None, keep: tuple[str, ...]) -> Packer:
        given = type(self.original).__name__
        raise OperandTypeError(
            f"expected a model from narrowcast.onnx.load to compress; got {given}. Export it to "
            "ONNX, or simulate a format with weights="
        )


class Magnitudes(NamedTuple):
    """Of a constant."""

    largest: float
    usual: float
    """A matrix's root mean square, or the least among a table's rows. Inf for any other."""


class Scales(Protocol):
    """The ways to multiply a program's constants by powers of two, and keep its outputs."""

    @property
    def freedoms(self) -> Sequence[Freedom]:
        """Any sum of their multiples is one too. The more local ones come first."""

    def magnitudes(self, constant: str, floor: float) -> Magnitudes:
        """The rows of a table that are below `floor` already do not count."""

    def writer(self, exponents: Mapping[str, int]) -> Writer:
        """That of the program with these constants rescaled. Source ids stay the same."""


class Writer(Protocol):
    """What a written program can hold, for one narrowing and engine. Operations go by source id."""

    is_exact: bool
    """Whether a written program has the bits of its trial. If so, a unit may also be split."""
    unit_reason: str
    """Why an operation stays wide that is only in a unit with one that must."""

    def study(self, samples: Iterable[Any]) -> None:
        """It comes first, for a program whose operations are known only from running it."""

    @property
    def program(self) -> Program:
        """What is converted: the user's, with float32 for what it had narrow."""

    @property
    def narrowing(self) -> Narrowing:
        """The user's, as it applies to `program`."""

    @property
    def outline(self) -> Outline: ...

    @property
    def computing(self) -> Set[int]:
        """The operations that compute with floats, and do not just move or cast them."""

    @property
    def unwritable(self) -> Mapping[int, str]:
        """Those that must stay wide, each with the reason."""

    @property
    def units(self) -> Sequence[frozenset[int]]:
        """Disjoint sets of them, each of which should have a single type."""

    @property
    def summed_narrow(self) -> Set[int]:
        """The products that the engine adds up narrow, unless a precision asks for float32 sums."""

    @property
    def constant_sizes(self) -> Mapping[Hashable, int]: ...

    @property
    def tables(self) -> Mapping[Hashable, Set[int]]:
        """The weights that could be stored narrow whatever reads their rows, and their lookups."""

    @property
    def probe(self) -> Callable[[Any], Mapping[str, Any]] | None:
        """Gives the values for a sample whose sizes set the scales of quantized operands."""

    @property
    def operands_note(self) -> str | None:
        """What to tell the user if any operand is quantized."""

    def scales(self, graphs: Iterable[Graph]) -> Scales | None:
        """How it can be rescaled, if it can. `graphs` are those of one sample."""

    def precisions(self, peaks: Mapping[str, float]) -> dict[int, Precision]:
        """Where it rounds otherwise than `narrowing` says. `peaks` are those of the `probe`."""

    def completed(self, kept: Set[int]) -> set[int]:
        """`kept`, and what cannot be narrow beside it."""

    def learns_from(self, written: Program, sample: Any) -> bool:
        """Whether it finds more that is `unwritable`, where a trial passed and `written` fails."""

    def write(self, overrides: Mapping[int, Precision | None]) -> Program:
        """A program of the front end's own, with the bits of `narrowing` so overridden."""

    def finished(self, written: Program) -> tuple[Any, str | None]:
        """What the user gets of the last one written, and any Python that makes it from theirs."""


WeightRole = Literal["factor", "table", "filter"]
"""A factor is a call's second operand, and multiplies the last axis of its first. A table is a
lookup's first. A filter is a convolution's second."""


class Weight(NamedTuple):
    """What is stored once, however many operations read it, and whichever way round."""

    name: str
    layer: str
    shape: tuple[int, int]
    """As a matrix whose rows are output channels, or a table's entries."""
    readers: Mapping[int, WeightRole]
    """By source id."""
    fmt: Format
    """The one that it has."""
    copies: int
    """How often the program has it."""


class Offer(NamedTuple):
    """A way in which an engine takes one weight, and runs it fast."""

    fmt: WeightFormat
    size: int
    """In bytes."""
    is_unpacked: bool
    """Whether the engine makes floats of it as it loads the program, and multiplies by those."""
    activation_block: int | None = None
    """If the engine then rounds what the weight multiplies to int8: how many share a scale."""


class Packer(Protocol):
    """What a written program can do with its weights, for one engine."""

    weights: Sequence[Weight]
    assumptions: str
    """What a verdict on a written program takes the engine to do."""

    def check(self, fmt: WeightFormat, *, is_family: bool) -> None:
        """Refuse a format in which the engine has no fast product."""

    def matrix(self, weight: Weight) -> Data:
        """Its values, perhaps as a view."""

    def offers(self, weight: Weight, fmt: WeightFormat, *, is_family: bool) -> list[Offer]:
        """In `fmt`; or if it `is_family`, with any blocks and zero points that suit the weight."""

    def parts(self, sample: Any, most: int) -> list[Any]:
        """A sample's batch, cut into samples; or only itself, if it seems to have none."""

    def write(self, packed: Mapping[str, PackedWeight]) -> tuple[Program, int]:
        """The program with these weights, by name, in place of its own; and its size in bytes."""
