"""The manual's examples run, and print what it shows.

- A page's `python` blocks and `narrowcast` commands run in order, in one namespace and one folder.
- What a `print` prints is in its comment, or else in a `text` block right after the code. What a
  command prints follows it in a `console` block. `...` stands for any text.
- A command exits with 0, or with 1 if it is shown to print FAIL first.
- `model.onnx` and its inputs come from `users_files`. `EXCUSED` names what cannot run here.
- A `python` block that starts with a path in a comment is a quotation, and must be in that file.
"""

import ast
import doctest
import json
import re
import shlex
import shutil
from typing import NamedTuple

import numpy as np
import onnx
import pytest
import tools
from manual import PAGES, blocks
from onnx_models import model_of, node
from paths import ROOT

import narrowcast as nc
from narrowcast.backends.registry import open_device
from narrowcast.cli import main

EXCUSED = {
    "--scheduler tcp://scheduler:8786": "a remote cluster; other tests run one on loopback",
}
LANGUAGES = {"python", "sh", "console", "text", "json", "c"}
EXTRAS = {"dask", "jax", "torch"}


class Command(NamedTuple):
    line: str
    shown: str | None

    @property
    def is_excused(self):
        return any(mark in self.line for mark in EXCUSED)

    @property
    def downloads(self):
        return "hf://" in self.line


def commands_in(block):
    text = re.sub(r"\\\n\s*", "", block.text)
    if block.language == "console":
        found = [part.split("\n", 1) for part in re.split(r"(?m)^\$ ", text)[1:]]
    else:
        found = [(line, None) for line in text.splitlines() if block.language == "sh"]
    lines = [(line.removeprefix("./dev "), shown) for line, shown in found]
    return [Command(line, shown) for line, shown in lines if line.startswith("narrowcast ")]


COMMANDS = [(page, each) for page in PAGES for x in blocks(page) for each in commands_in(x)]


@pytest.fixture(autouse=True)
def users_files(tmp_path, monkeypatch):
    """What the manual calls the user's own: a model that overflows f16, and inputs for it."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    nodes = [
        node("MatMul", "x w", "hidden", name="/dense/MatMul"),
        node("Mul", "hidden hidden", "square", name="/norm/Mul"),
        node("ReduceMean", "square last", "mean", name="/norm/ReduceMean"),
        node("Sqrt", "mean", "root", name="/norm/Sqrt"),
        node("Div", "hidden root", "y", name="/norm/Div"),
    ]
    weights = {"w": 300 * np.eye(8, dtype=np.float32), "last": [-1]}
    onnx.save(model_of(nodes, {"x": ("float32", ["batch", 8])}, weights=weights), "model.onnx")
    x = np.linspace(-1, 2, 32, dtype=np.float32).reshape(2, 2, 8)
    np.savez("sample.npz", x=x[0])
    (tmp_path / "samples.json").write_text(json.dumps([{"x": each.tolist()} for each in x]))


def assert_shown(printed, shown, where):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    matches = doctest.OutputChecker().check_output(shown, printed, flags)
    assert matches, f"{where} shows:\n{shown}\nbut it printed:\n{printed}"


def run_command(command, capsys):
    with pytest.raises(SystemExit) as exit_:
        main(shlex.split(command.line.replace(" MODEL", " model.onnx"), comments=True)[1:])
    printed, errors = capsys.readouterr()
    assert exit_.value.code == (command.shown or "").startswith("FAIL"), (command.line, errors)
    if command.shown is not None:
        assert_shown(printed, command.shown, command.line)


def require_what_it_uses(code):
    for name in EXTRAS.intersection(re.findall(r"(?m)^import (\w+)", code)):
        tools.module(name)
    if 'device="opencl"' in code:
        tools.module("pyopencl")
        try:
            open_device("opencl")
        except nc.Error as error:
            tools.require(False, f"an OpenCL device: {error}")


def run_python(block, namespace, capsys, where):
    if quoted := re.match(r"# (src/\S+\.py)\n", block.text):
        assert block.text[quoted.end() :] in (ROOT / quoted[1]).read_text(encoding="utf-8"), where
        return
    require_what_it_uses(block.text)
    lines, rest = block.text.splitlines(), ""
    for statement in ast.parse(block.text).body:
        exec(compile(ast.Module([statement], []), "example.py", "exec"), namespace)
        printed = capsys.readouterr().out
        comment = lines[statement.end_lineno - 1].partition("  # ")[2]
        if comment and lines[statement.lineno - 1].startswith("print("):
            assert_shown(printed, comment, f"{where}, line {statement.lineno}")
        else:
            rest += printed
    if block.shown is not None:
        assert_shown(rest, block.shown, where)


def loads_a_module(block):
    return "from_pretrained" in block.text


@pytest.mark.thorough
def test_blocks_on_a_real_module(capsys):
    tools.module("transformers")
    for page in PAGES:
        for block in filter(loads_a_module, blocks(page)):
            run_python(block, {"__name__": "example"}, capsys, f"the block at {page}:{block.line}")


def has_examples(page):
    return any(x.language == "python" or commands_in(x) for x in blocks(page))


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)))
def test_page(page, capsys):
    namespace = {"__name__": "example"}
    for block in blocks(page):
        if block.language == "python" and not loads_a_module(block):
            run_python(block, namespace, capsys, f"the block at {page}:{block.line}")
        for command in commands_in(block):
            if not command.is_excused and not command.downloads:
                run_command(command, capsys)


def real_model_commands():
    """Each once, with its output if a page shows it. `./dev test` runs only the README's."""
    in_readme = {command.line for page, command in COMMANDS if page == "README.md"}
    ordered = sorted(COMMANDS, key=lambda pair: pair[1].shown is not None)
    for command in {command.line: command for _, command in ordered if command.downloads}.values():
        later = pytest.mark.slow if " compress " in command.line else pytest.mark.thorough
        marks = [] if command.line in in_readme else [later]
        yield pytest.param(command, marks=marks, id=command.line.split()[1])


@pytest.mark.parametrize("command", list(real_model_commands()))
def test_command_on_a_real_model(command, capsys):
    run_command(command, capsys)


@pytest.mark.parametrize("page", PAGES)
def test_every_block_says_what_it_is(page):
    """A block with no language would not be run."""
    assert [x.line for x in blocks(page) if x.language not in LANGUAGES] == []


@pytest.mark.parametrize("mark", EXCUSED)
def test_an_excuse_covers_one_command(mark):
    assert sum(mark in command.line for _, command in COMMANDS) == 1
