"""The README, the changelog and the pages under docs/, parsed as Markdown."""

import re
from typing import NamedTuple

from markdown_it import MarkdownIt
from paths import ROOT

PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


class Block(NamedTuple):
    language: str
    text: str
    line: int
    shown: str | None
    """The `text` block that follows it directly, which is what it prints."""


def tokens(page):
    return MarkdownIt().enable("table").parse(PAGES[page].read_text(encoding="utf-8"))


def blocks(page):
    parsed = tokens(page)
    return [
        Block(token.info, token.content, token.map[0] + 1, after and _text_block(after))
        for token, after in zip(parsed, [*parsed[1:], None], strict=True)
        if token.type == "fence"
    ]


def _text_block(token):
    return token.content if token.type == "fence" and token.info == "text" else None


def spans(page, kind):
    """The inline tokens of one kind, such as links or code."""
    return [span for token in tokens(page) for span in token.children or () if span.type == kind]


def anchors(page):
    """As GitHub makes them from the headings."""
    parsed = tokens(page)
    titles = [parsed[at + 1].content for at, x in enumerate(parsed) if x.type == "heading_open"]
    return [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]


def first_columns(page):
    """For each heading, the code in the first column of the tables under it."""
    parsed, found, heading = tokens(page), {}, None
    for at, token in enumerate(parsed):
        if token.type == "heading_open":
            heading = parsed[at + 1].content.strip("`")
        elif token.type == "tr_open" and parsed[at + 1].type == "td_open":
            code = [x.content for x in parsed[at + 2].children if x.type == "code_inline"]
            found.setdefault(heading, []).extend(code)
    return found
