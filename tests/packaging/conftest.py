"""A clone of the working tree, its wheel, and environments that have seen neither."""

import os
import shutil
import subprocess
import sys

import pytest
import tools
from paths import ROOT


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """All that git would commit, so that nothing ignored or left from a build can help."""
    git, folder = tools.program("git"), tmp_path_factory.mktemp("clone")
    tools.require((ROOT / ".git").exists(), "a git checkout")
    listed = output_of(
        git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT
    )
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.fixture(scope="session")
def wheel(clone, tmp_path_factory):
    """Built from the source distribution, which must therefore be whole too."""
    folder = tmp_path_factory.mktemp("dist")

    def build(kind, source):
        script = f"import sys, setuptools.build_meta as backend; backend.build_{kind}(sys.argv[1])"
        output_of(sys.executable, "-I", "-c", script, folder, cwd=source)

    build("sdist", clone)
    (archive,) = folder.glob("*.tar.gz")
    output_of("tar", "--extract", "--strip-components=1", "--file", archive, cwd=folder)
    build("wheel", folder)
    (built,) = folder.glob("*.whl")
    return built


class Environment:
    """A new virtual environment, and a working folder that holds none of the source."""

    def __init__(self, folder, python):
        self.folder, self.prefix = folder, folder / "venv"
        self.variables = {x: y for x, y in os.environ.items() if not x.startswith("PYTHON")} | {
            "PATH": os.pathsep.join([str(self.prefix / "bin"), os.environ["PATH"]]),
            "VIRTUAL_ENV": str(self.prefix),
            "NARROWCAST_CACHE_DIR": str(folder / "kernels"),
        }
        self.run(python, "-m", "venv", "--without-pip", self.prefix)

    def run(self, *command):
        return output_of(*command, cwd=self.folder, env=self.variables)

    def pip(self, *arguments):
        return self.run(sys.executable, "-m", "pip", "--python", self.prefix, *arguments)

    def uv(self, *arguments):
        """`uv pip`, which is much quicker where the installer is not what is tested."""
        return self.run(tools.module("uv").find_uv_bin(), "pip", *arguments)


@pytest.fixture
def new_environment(tmp_path):
    def create(version=None):
        return Environment(tmp_path, _find_python(version) if version else sys.executable)

    yield create
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)  # pytest would keep gigabytes.


def _find_python(version):
    command = [tools.module("uv").find_uv_bin(), "python", "find", "--no-project", version]
    found = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return tools.require(found, f"Python {version} on the PATH")
