"""What a device can be relied on for. Each thing is tried once, when a program first needs it.

A library that is absent, or a matrix instruction that fails its trial, leaves its products to the
later rows of the table of methods.
"""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from narrowcast.backends.device import Device
from narrowcast.backends.gpu.cuda import libraries
from narrowcast.backends.gpu.cuda.calls import Request
from narrowcast.backends.gpu.cuda.device import CudaDevice
from narrowcast.backends.gpu.matrix_probe import Run, disagreement
from narrowcast.backends.gpu.methods import METHODS
from narrowcast.backends.gpu.schedule.kernels import GpuKernel, GpuMatrixKernel
from narrowcast.errors import DeviceError
from narrowcast.formats import widens
from narrowcast.schedule.methods import ProductMethod
from narrowcast.schedule.plans import Product


class Trust:
    def __init__(self, device: Device, run: Run) -> None:
        self.device, self._run = device, run
        self.target = device.target
        """The device's, without the instructions that have failed."""
        self._passed: set[object] = set()

    def methods(self, refused: Collection[Request]) -> list[ProductMethod]:
        """The table, in which a library's row fits only what that library may yet take."""

        def fits(method: ProductMethod, product: Product) -> bool:
            return (
                method.fits(product)
                and Request(method.name, product.sizes) not in refused
                and isinstance(self.device, CudaDevice)
                and libraries.absence(self.device, method.name) is None
            )

        return [
            x._replace(fits=partial(fits, x)) if x.name in libraries.ENGINES else x for x in METHODS
        ]

    def admits(self, kernels: Sequence[GpuKernel]) -> bool:
        """Whether they may all run. If not, `target` has lost an instruction."""
        with self.device.lock:
            return all(self._admits(x) for x in kernels if isinstance(x, GpuMatrixKernel))

    def _admits(self, kernel: GpuMatrixKernel) -> bool:
        instruction, others = kernel.instruction, self.target.matrix_instructions
        form = instruction, kernel.tile, kernel.a, kernel.b
        if instruction not in others or form in self._passed:
            return instruction in others
        try:
            fault = disagreement(kernel, self._run)
        except DeviceError as error:
            fault = str(error)
        if not fault:
            self._passed.add(form)
            return True
        is_first = self.target == self.device.target
        # One of a wider format would only take over the same products.
        kept = tuple(x for x in others if not widens(instruction.operands, x.operands))
        self.target = replace(self.target, matrix_instructions=kept)
        if is_first:
            warnings.warn(self._report(kernel, fault), RuntimeWarning, stacklevel=2)
        return False

    def _report(self, kernel: GpuMatrixKernel, fault: str) -> str:
        instruction, tile = kernel.instruction, kernel.tile
        layout = "/".join("depth" if x.along_depth else "lines" for x in (kernel.a, kernel.b))
        return (
            f"{self.device.name}: the {instruction.operands} matrix instruction does not give the "
            f"bits of {instruction.unit!r}, so slower kernels take its place. Results stay right. "
            f"Please report: {self.device.model}, {self.target.name}, {instruction.intrinsic}, "
            f"tile {tile.rows}x{tile.columns} along {layout}: {fault}"
        )
