"""The wheel passes a cross-section of the tests with every version that pyproject.toml names."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from paths import ROOT

pytestmark = pytest.mark.packaging

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PROJECT, EXTRAS = SETTINGS["project"], SETTINGS["project"]["optional-dependencies"]
PYTHONS = [x.split()[-1] for x in PROJECT["classifiers"] if ":: Python :: 3." in x]

CORE = [
    "formats/test_format.py",
    "api/compiling/test_jit.py",
    "api/interop/test_pickle.py",
    "cli/test_convert_command.py",
]
"""Tracing, compiling, and the main job from its command line."""

DEPENDENCIES = [
    "cli/test_commands.py",
    "api/interop/test_save.py",
    "frontends/onnx/read/test_files.py",
    "ops/numpy/test_errors.py",
    "cli/test_formats_command.py",
]

EXTRA_TESTS = [
    "backends/gpu/devices/test_drivers.py",
    "analysis/cluster/test_cluster.py",
    "backends/gpu/cuda/test_libraries.py",
]


def oldest(requirements):
    return [each.replace(">=", "==") for each in requirements]


def run_tests(environment, clone, files):
    """The clone's source is not on the path, so they import what was installed."""
    paths = [clone / "tests" / file for file in files]
    print(environment.run("pytest", "-q", "-rfs", "--tb=line", "-p", "no:cacheprovider", *paths))


@pytest.mark.parametrize("python", PYTHONS[1:])
def test_the_newest_of_everything(python, new_environment, wheel, clone):
    environment, is_newest = new_environment(python), python == PYTHONS[-1]
    environment.uv("install", f"{wheel}[test,dask,opencl]")
    run_tests(environment, clone, CORE + DEPENDENCIES if is_newest else CORE)


def test_the_oldest_of_everything(new_environment, clone):
    assert PROJECT["requires-python"] == f">={PYTHONS[0]}"
    environment = new_environment(PYTHONS[0])
    environment.uv("install", *oldest(SETTINGS["build-system"]["requires"]))
    pins = oldest(PROJECT["dependencies"])
    environment.uv("install", "--no-build-isolation", f"{clone}[test]", *pins)
    run_tests(environment, clone, CORE + DEPENDENCIES)


def test_the_oldest_of_the_extras(new_environment, wheel, clone):
    """NVIDIA's libraries need a card, so the tests stand in for them under their Python layers."""
    environment = new_environment(PYTHONS[0])
    cuda = {Requirement(each).name: each for each in oldest(EXTRAS["cuda"])}
    pins = [*oldest([*EXTRAS["dask"], *EXTRAS["opencl"]]), cuda["cuda-bindings"]]
    environment.uv("install", f"{wheel}[test]", *pins, "cuda-pathfinder")
    environment.uv("install", "--no-deps", cuda["nvmath-python"], cuda["nvidia-cudnn-frontend"])
    run_tests(environment, clone, EXTRA_TESTS)


@pytest.mark.parametrize("resolution", ["lowest-direct", "highest"])
def test_the_cuda_extra_resolves(resolution, new_environment, clone):
    """This reads only the metadata of some gigabytes of wheels."""
    options = [
        "--extra=cuda",
        "--extra=cudnn",
        f"--resolution={resolution}",
        "--no-annotate",
        "--no-header",
    ]
    options += ["--python-platform=x86_64-manylinux_2_28"]
    resolved = new_environment().uv("compile", *options, clone / "pyproject.toml")
    versions = dict(line.split("==") for line in resolved.split())
    assert Version(versions["nvidia-cublas"]).major == Version(versions["cuda-bindings"]).major
