"""Another library has set flush-to-zero, or another direction of rounding: no result changes."""

import ctypes
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

import narrowcast as nc
from narrowcast.support.float_mode import is_default_mode

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="sets MXCSR through glibc"
)

READS_ZERO, WRITES_ZERO, DOWN, UP, TOWARD_ZERO = 0x40, 0x8000, 0x2000, 0x4000, 0x6000
FLUSH = READS_ZERO | WRITES_ZERO


def results_in(bits, when, folder):
    """From a fresh process with a cold cache. What it leaves in the cache is a result too."""
    script = Path(__file__).with_name("in_float_mode.py")
    command = [sys.executable, script, hex(bits), when, folder]
    environment = os.environ | {"NARROWCAST_CACHE_DIR": str(folder / "cache")}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    kernels = {x.name: x.read_bytes() for x in (folder / "cache").rglob("*") if x.is_file()}
    assert kernels
    return json.loads(finished.stdout) | {"kernels": kernels}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return results_in(0, "after", tmp_path_factory.mktemp("usual"))


@pytest.mark.parametrize(
    ("bits", "when"),
    [
        (FLUSH | UP, "before"),
        *(
            pytest.param(bits, when, marks=pytest.mark.slow)
            for bits, when in [(FLUSH, "after"), (DOWN, "before"), (TOWARD_ZERO, "after")]
        ),
    ],
)
@pytest.mark.thorough
def test_no_result_changes(expected, bits, when, tmp_path):
    actual = results_in(bits, when, tmp_path)
    assert [name for name in expected if actual[name] != expected[name]] == []


@pytest.mark.parametrize("bits", [READS_ZERO, WRITES_ZERO, DOWN, UP, TOWARD_ZERO])
def test_a_traced_function_sees_the_default_and_an_error_restores_the_callers(bits):
    seen = []

    def failing(x):
        seen.append(is_default_mode())
        raise KeyError

    libm = ctypes.CDLL("libm.so.6")
    usual, changed, left = ((ctypes.c_uint32 * 8)() for _ in range(3))
    libm.fegetenv(usual)
    changed[:] = [*usual[:7], usual[7] | bits]
    libm.fesetenv(changed)
    try:
        seen.append(is_default_mode())
        with pytest.raises(KeyError):
            nc.jit(failing)(1.0)
        libm.fegetenv(left)
    finally:
        libm.fesetenv(usual)
    assert seen == [False, True]
    assert left[7] >> 6 == changed[7] >> 6
