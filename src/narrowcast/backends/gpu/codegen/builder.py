"""Writes a GPU kernel as text: its parameters, threads, barriers and memories."""

from collections.abc import Sequence

from narrowcast.backends.gpu.codegen.dialects import DIALECTS, GLOBAL, SHARED, Builtin
from narrowcast.backends.gpu.codegen.replacements import replacement
from narrowcast.backends.gpu.schedule.kernels import ALIGNMENT, BANK_BYTES, MOST_NUMBERS
from narrowcast.backends.llvm.builder import Builder, Pointer, pointer_text
from narrowcast.backends.llvm.values import I64, Scalar, Value, type_text
from narrowcast.targets import Target


class AlignedPointer(Pointer):
    """Its vectors are whole and aligned, as the schedule ensures. A GPU has no masks or gathers."""

    def load(self, lanes: int = 1, count: Value | None = None) -> Value:
        assert count is None
        text = f"load {type_text(self.dtype, lanes)}, {self.typed}, align {self._alignment(lanes)}"
        return self.builder.emit(text, self.dtype, lanes)

    def store(self, value: Value, count: Value | None = None) -> None:
        assert count is None and value.dtype == self.dtype, (value.typed, self.dtype)
        self.builder.statement(
            f"store {value.typed}, {self.typed}, align {self._alignment(value.lanes)}"
        )

    def gather(self, offsets: Value) -> Value:
        return Value.joined([self[offset] for offset in offsets.split()])

    def scatter(self, offsets: Value, value: Value, count: Value | None) -> None:
        for offset, element in zip(offsets.split(), value.split(), strict=True):
            (self + offset).store(element, count)

    def prefetch(self) -> None:
        """Other threads run while one waits."""

    def _alignment(self, lanes: int) -> int:
        return min(lanes * self.dtype.itemsize, ALIGNMENT)


class GpuBuilder(Builder):
    """One kernel. It gains parameters as they are asked for, in the order of the ABI."""

    def __init__(self, target: Target, name: str, threads: int) -> None:
        super().__init__(target, name, parameter_count=0)
        assert target.dialect is not None
        self.dialect, self.threads = DIALECTS[target.dialect], threads
        self.stack_space = self.dialect.stack_space
        self._blocks = 2
        self._pointers: list[str] = []
        self._table, self._in_table = AlignedPointer(self, "%table", I64, GLOBAL), 0

    def head(self) -> str:
        pointers = [*self._pointers, self._table.typed] if self._in_table else self._pointers
        parameters = ", ".join([*pointers, *(x.typed for x in self.parameters)])
        attributes = self.dialect.attributes.format(threads=self.threads, blocks=self._blocks)
        return f"define {self.dialect.convention} void @{self.name}({parameters}) #0 {attributes}"

    def next_pointer(self, dtype: Scalar, is_constant: bool = False) -> AlignedPointer:
        """`is_constant` promises that nothing writes what is read through it during the launch."""
        name, promise = f"%m{len(self._pointers)}", "noalias readonly " * is_constant
        self._pointers.append(f"{pointer_text(GLOBAL)} {promise}{name}")
        return AlignedPointer(self, name, dtype, GLOBAL)

    def next_number(self) -> Value:
        if len(self.parameters) == MOST_NUMBERS:
            self._in_table += 1
            return self._table[self._in_table - 1]
        self.parameters.append(Value(self, f"%p{len(self.parameters)}", I64))
        return self.parameters[-1]

    def index(self, builtin: Builtin) -> Value:
        return self.call(builtin.name, builtin.arguments, self.dialect.index_type).convert(I64)

    def barrier(self) -> None:
        """Wait for the whole block, and see what it has written to shared memory."""
        self.statement(self.dialect.fence)
        self.perform(self.dialect.barrier.name, *self.dialect.barrier.arguments)
        self.declarations[self.dialect.barrier.name] += " convergent"
        self.statement(self.dialect.fence)

    def shared(self, purpose: str, dtype: Scalar, count: int) -> AlignedPointer:
        # PoCL gives each block its own array only if it is named as Clang would name it.
        name = f"@{self.name}.{purpose}"
        contents = f"[{count} x {type_text(dtype)}] undef, align {ALIGNMENT}"
        self.declarations[name] = f"{name} = internal addrspace({SHARED}) global {contents}"
        return AlignedPointer(self, name, dtype, SHARED)

    def large_shared(self, count: int, dtype: Scalar) -> AlignedPointer:
        """The kernel's only array, which starts at the first bank. Its block may then have a
        multiprocessor, and all the registers, to itself."""
        self._blocks, name = 1, f"@{self.name}_large"
        linkage, contents = "internal", f"[{count} x {type_text(dtype)}] undef"
        if self.dialect.sizes_shared_at_launch:
            linkage, contents = "external", f"[0 x {type_text(dtype)}]"
        text = f"{name} = {linkage} addrspace({SHARED}) global {contents}, align {BANK_BYTES}"
        self.declarations[name] = text
        return AlignedPointer(self, name, dtype, SHARED)

    def stack(self, dtype: Scalar, count: int) -> AlignedPointer:
        return AlignedPointer(self, super().stack(dtype, count).name, dtype, self.stack_space)

    def call(
        self, name: str, arguments: Sequence[Value | str], dtype: Scalar, lanes: int = 1
    ) -> Value:
        if own := replacement(name, self.target.dialect):
            return own(*arguments)
        return super().call(name, arguments, dtype, lanes)

    def call_for_several(
        self, name: str, arguments: Sequence[Value | str], dtype: Scalar, count: int
    ) -> list[Value]:
        """Call an intrinsic whose result is a structure of numbers."""
        returned = f"{{{', '.join([type_text(dtype)] * count)}}}"
        result = self.named(self._call_text(name, arguments, returned))
        return [self.emit(f"extractvalue {returned} {result}, {at}", dtype) for at in range(count)]
