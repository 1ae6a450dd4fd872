"""The JIT on an Arm host: an Arm Python, kept in build/arm, runs `on_arm.py` under qemu."""

import os
import sys
from importlib import metadata
from pathlib import Path

import pytest
import tools
from c_programs import MACHINES, output_of
from paths import ROOT

PREFIX = ROOT / "build" / "arm"
PROCESSORS = {
    "cortex-a57": ("aarch64", "0xd07", "fp asimd crc32", "emulated"),
    "neoverse-v1": ("aarch64+bf16", "0xd40", "fp asimd crc32 atomics sve bf16", "native"),
}
"""For each: how it is emulated, what Linux says of it, and how it should round to bfloat16."""


@pytest.fixture(scope="module")
def python():
    if not (PREFIX / "bin/python3.11").exists():
        create = ["create", "--yes", "--prefix", PREFIX, "--platform", "linux-aarch64"]
        packages = ["--override-channels", "--channel", "conda-forge", "python=3.11", "libstdcxx"]
        output_of(tools.program("micromamba"), *create, *packages)
    wheels = [f"{x}=={metadata.version(x)}" for x in ("llvmlite", "ml_dtypes", "numpy")]
    platforms = [f"--platform=manylinux_2_{x}_aarch64" for x in (17, 27, 28)]
    install = ["install", "--upgrade", "--only-binary=:all:", "--python-version=3.11", *platforms]
    site = PREFIX / "lib/python3.11/site-packages"
    output_of(sys.executable, "-m", "pip", *install, "--target", site, *wheels, "platformdirs")
    return PREFIX / "bin/python3.11"


@pytest.mark.slow
@pytest.mark.parametrize("name", PROCESSORS)
def test_the_jit_is_right(python, name, tmp_path):
    target, part, features, rounding = PROCESSORS[name]
    program, *options = MACHINES[target].emulator
    # qemu looks for every file under this root first, and LLVM names the processor from this one.
    (tmp_path / "proc").mkdir()
    facts = {"processor": 0, "Features": features, "CPU implementer": "0x41", "CPU part": part}
    (tmp_path / "proc/cpuinfo").write_text("".join(f"{x}\t: {y}\n" for x, y in facts.items()))
    (tmp_path / "lib").symlink_to(MACHINES[target].root / "lib")
    printed = output_of(
        *(tools.program(program), *options, "-L", tmp_path),
        *(python, Path(__file__).with_name("on_arm.py")),
        env=os.environ | {"PYTHONPATH": f"{ROOT / 'src'}:{ROOT / 'tests/helpers'}"},
    )
    assert printed.decode().split() == ["aarch64", name, rounding]
