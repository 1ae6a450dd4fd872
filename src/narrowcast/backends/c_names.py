"""The names in a C header. Those that come from a function or a model can hold anything."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from narrowcast.errors import ArgumentError

BANNER = "/* Made by narrowcast"
"""How a header begins, so that only one of ours is ever replaced."""

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum explicit export extern false float for
    friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or
    or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try
    typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile while
    xor xor_eq
"""
"""Those of C and of C++, since both may include a header."""
LIBRARY_FUNCTIONS = ("fma", "fmaf", "memcpy", "memset")
"""All that an object may call."""


class ExportNames(NamedTuple):
    """What the user calls a program, its inputs and its outputs."""

    program: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    entry: str | None = None
    """The name of the C function, if one was chosen."""

    @property
    def function(self) -> str:
        """The prefix keeps an export of `np.tanh` from taking the place of the C library's."""
        return self.entry or _identifier("nc", self.program)

    def choosing(self, entry: str) -> "ExportNames":
        if not (isinstance(entry, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]*", entry)):
            raise ArgumentError(
                f"expected a C name: a letter, then letters, digits or underscores; got {entry!r}"
            )
        if entry in (*_KEYWORDS.split(), *LIBRARY_FUNCTIONS, "main") or entry.endswith("_t"):
            raise ArgumentError(f"expected a name that C and C++ do not reserve; got {entry!r}")
        return self._replace(entry=entry)

    def parameters(self) -> Iterator[str]:
        """A name for each input, then each output. No two are alike, even in capitals."""
        taken = set()
        for prefix, texts in (("in", self.inputs), ("out", self.outputs)):
            for stem in (_identifier(prefix, text).lower() for text in texts):
                numbered = (f"{stem}_{number}" for number in itertools.count(2))
                name = next(x for x in itertools.chain([stem], numbered) if x not in taken)
                taken.add(name)
                yield name


def _identifier(prefix: str, text: str) -> str:
    return "_".join([prefix, *re.findall("[A-Za-z0-9]+", text)])


def quoted(text: str) -> str:
    """`text` as a JSON string that can neither end a comment nor hold a trigraph."""
    return json.dumps(text).replace("*", r"\u002a").replace("?", r"\u003f")
