"""Which stages share a launch. `programs.py` has the checks of their bits."""

import numpy as np
import pytest
from backends.gpu.kernels.programs import floats, written_out_norm
from backends.gpu.kernels.simulator import planned
from backends.gpu.kernels.toolchains import accepted

import narrowcast as nc
from narrowcast.backends.gpu.schedule.kernels import RowsKernel

LAYERS = {
    "softmax": lambda x, w: nc.softmax(x * w),
    "log_softmax": lambda x, w: nc.log_softmax(x),
    "layer_norm": lambda x, w: nc.layer_norm(x, w, w),
    "rms_norm": lambda x, w: nc.rms_norm(x, w),
    "written out": written_out_norm,
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("shape", [(17,), (2, 12, 20, 20), (300, 384), (3, 4096)])
@pytest.mark.parametrize("fmt", ["bf16", "f32"])
def test_a_layer_is_one_kernel_with_no_temporary(name, shape, fmt):
    program = planned(LAYERS[name], floats(fmt, *shape), floats(fmt, shape[-1]))[1]
    assert [type(x.kernel) for x in program.launches] == [RowsKernel]
    assert program.arena.nbytes == 0


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x - x.sum(), (300, 300)),
        (lambda x: nc.softmax(x, axis=0), (300, 300)),
        (lambda x: x.T - x.sum(1), (300, 300)),
    ],
)
def test_no_block_takes_what_the_whole_card_should(function, shape):
    *_, last = planned(function, floats("f32", *shape))[1].launches
    assert last.grid * last.block * 8 >= np.prod(shape)


@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_the_kernel_moves_whole_vectors_and_does_not_spill(name, tmp_path):
    arguments = floats("bf16", 64, 1024), floats("bf16", 1024)
    lowered = nc.jit(LAYERS[name]).lower(*arguments, target="sm_90")
    assert "ld.global.nc.v4.b32" in lowered.asm and "st.global.v4.b32" in lowered.asm
    assert ".global.nc.b16" not in lowered.asm and "st.global.b16" not in lowered.asm
    assert " 0 bytes stack frame" in accepted(lowered.object, "sm_90", tmp_path, "-v")
