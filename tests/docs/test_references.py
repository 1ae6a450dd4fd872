"""What the manual points to exists: links, anchors, files and options."""

import re
from urllib.parse import urlsplit

import pytest
import typer
from manual import PAGES, anchors, blocks, spans
from paths import ROOT

from narrowcast.cli.app import app

PACKAGE = ROOT / "src" / "narrowcast"
FOLDERS = {
    **{path.name: PACKAGE for path in PACKAGE.iterdir() if path.is_dir()},
    **dict.fromkeys([".ci", "benchmarks", "docs", "examples", "scripts", "src", "tests"], ROOT),
}


def links(page):
    targets = (urlsplit(span.attrs["href"]) for span in spans(page, "link_open"))
    return [target for target in targets if not target.scheme]


def code_of(page):
    shell = [block.text for block in blocks(page) if block.language in ("sh", "console", "text")]
    return "\n".join([*shell, *(span.content for span in spans(page, "code_inline"))])


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    assert len(set(anchors(page))) == len(anchors(page)), "two headings have the same anchor"
    for link in links(page):
        path = PAGES[page].parent / (link.path or page)
        assert path.exists(), link.geturl()
        assert not link.fragment or link.fragment in anchors(path.name), link.geturl()


@pytest.mark.parametrize("page", PAGES)
def test_named_files_exist(page):
    paths = re.findall(r"(?<![\w/.:-])([\w.]+)(/[\w/.]*)", code_of(page))
    named = [FOLDERS[top] / f"{top}{rest}".rstrip(".") for top, rest in paths if top in FOLDERS]
    assert [path for path in named if not path.exists()] == []


def test_the_readme_lists_every_page():
    listed = {link.path.removeprefix("docs/") for link in links("README.md")}
    assert set(PAGES) - listed == {"README.md"}


def test_the_command_line_page_has_every_command_and_option():
    commands = typer.main.get_command(app).commands
    synopsis = blocks("command-line.md")[0].text
    usage = dict(re.findall(r"narrowcast (\w+)(.*)", synopsis))
    assert list(usage) == list(commands)
    shared = set(re.findall(r"--[\w-]+", code_of("command-line.md").replace(synopsis, "")))
    for name, command in commands.items():
        options = [set(each.opts) for each in command.params if each.opts[0].startswith("-")]
        listed = set(re.findall(r"(?<= )--?\w+|(?<=\[)--?\w+", usage[name]))
        assert listed <= set().union(*options), name
        assert [each for each in options if not each & (listed | shared)] == [], name
