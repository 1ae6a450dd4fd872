"""A whole program as one module: its kernels, a runner, the runner's tables and the weights.

Only the entry point is global, and nothing in the module is ever written to. Weights never go into
IR, where they would take many times their size: LLVM leaves a gap in the object, which is filled.
"""

from functools import cached_property

from narrowcast.backends.c_names import ExportNames
from narrowcast.backends.cpu.build import build
from narrowcast.backends.cpu.codegen.kernel import emit_kernel
from narrowcast.backends.cpu.codegen.runner import lone_runner
from narrowcast.backends.cpu.export.c_entry import emit_start, entry_text, workspace_bytes
from narrowcast.backends.cpu.export.header import header_text
from narrowcast.backends.cpu.runtime.linking import Linker, Symbol, Tables
from narrowcast.backends.cpu.schedule.program import schedule
from narrowcast.backends.llvm import machine_code
from narrowcast.backends.llvm.builder import module_text
from narrowcast.backends.weights import WeightStore
from narrowcast.errors import CompilerError, UnsupportedError
from narrowcast.formats import Data
from narrowcast.ir import Graph
from narrowcast.schedule.access import Buffer, row_major
from narrowcast.schedule.arena import aligned
from narrowcast.targets import Target, host
from narrowcast.transforms.tables import shrink_tables

MOST_WEIGHT_BYTES = 2_000_000_000
"""Code reaches its constants by 32-bit offsets, and the weights may be linked between the two."""

_MARK = "narrowcast's weights follow".ljust(64, ".")
"""Stands before the gap, to find it by in an object file of any format."""


class Export:
    """A prepared graph, for contiguous inputs and one thread."""

    def __init__(self, graph: Graph, target: Target, names: ExportNames) -> None:
        self._graph, self._target, self._names = graph, target, names
        strides = [row_major(node.shape) for node in graph.inputs]
        self._program = program = schedule(shrink_tables(graph), strides, target, 1, True)
        self._places, self._weights_end = _place_weights(program.weights)
        self._tables = Tables()
        self._linker = Linker[Symbol](
            program,
            {kernel: Symbol(f"kernel.{number}") for number, kernel in enumerate(program.kernels)},
            {buffer: Symbol("program.weights", start) for buffer, start in self._places.items()},
            self._tables.place,
        )
        self._instructions = self._linker.assemble(program.steps)

    @property
    def header(self) -> str:
        size, checks = workspace_bytes(self._program), list(self._linker.checks.values())
        return header_text(self._graph, self._names, self._target.name, size, checks)

    @property
    def llvm(self) -> str:
        """The weights are only declared, so that code which reads them cannot link without them."""
        weights = f"@program.weights = external hidden constant [{self._weights_end} x i8]"
        return f"{self._code}\n{weights}\n" if self._places else f"{self._code}\n"

    @property
    def object(self) -> bytes:
        if not self._places:
            return machine_code.to_object(self.llvm, self._target)
        size = self._weights_end - len(_MARK)
        if size > MOST_WEIGHT_BYTES:
            raise UnsupportedError(
                f"expected at most {MOST_WEIGHT_BYTES:,} bytes of weights to export; got {size:,}"
            )
        mark, gap = f"[{len(_MARK)} x i8]", f"[{size} x i8]"
        weights = f'{{{mark}, {gap}}} {{{mark} c"{_MARK}", {gap} zeroinitializer}}, align 64'
        text = f"{self._code}\n@program.weights = internal constant {weights}\n"
        contents = bytearray(machine_code.to_object(text, self._target))
        with memoryview(contents)[contents.index(_MARK.encode()) :] as region:
            for start, buffer in {start: x for x, start in self._places.items()}.items():
                array = WeightStore().fetch(buffer, _evaluate)
                if array.nbytes != buffer.nbytes:
                    raise CompilerError(f"expected {buffer.nbytes} bytes; got {array.nbytes}")
                region[start : start + buffer.nbytes] = array.tobytes()
        return bytes(contents)

    @cached_property
    def _code(self) -> str:
        target, graph = self._target, self._graph
        kernels = [emit_kernel(x, target, at.name) for x, at in self._linker.kernels.items()]
        runner = lone_runner(target)
        start = emit_start(self._program, runner[-1], self._instructions, [*self._linker.checks])
        inputs = [node.type for node in graph.inputs]
        entry = entry_text(self._names.function, inputs, len(graph.outputs), start)
        private = module_text(*kernels, *runner, start).replace("define ", "define internal ")
        return "\n".join([entry, private, *self._tables.definitions])


def _evaluate(expression: Graph) -> Data:
    return build(expression, [], host(), None)([])[0]


def _place_weights(buffers: list[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Where each weight starts, and where the last ends. Those that are alike share one place."""
    places: dict[Buffer, int] = {}
    known: dict[object, int] = {}
    end = len(_MARK)
    for buffer in buffers:
        places[buffer] = known.setdefault(tuple(vars(buffer).values()), end)
        end = max(end, places[buffer] + aligned(buffer.nbytes))
    return places, end
