"""The table in the docs says what the targets' records say."""

import re

from paths import ROOT

from narrowcast.formats import as_format
from narrowcast.targets import TARGETS

PAGE = ROOT / "docs" / "targets.md"


def test_each_target_has_one_row_and_it_is_right():
    names, documented = list(TARGETS), []
    for listed, cells in re.findall(r"^\| (`.*?) \| (native \|.*) \|$", PAGE.read_text(), re.M):
        for first, last in re.findall(r"`(.+?)`(?: to `(.+?)`)?", listed):
            for name in names[names.index(first) : names.index(last or first) + 1]:
                target = TARGETS[name]
                natives = (*target.native_formats, *target.saturating_formats)
                columns = [as_format(x) in natives for x in ("f32", "f16", "bf16", "e5m2", "tf32")]
                assert [cell == "native" for cell in cells.split(" | ")[:-1]] == columns, name
                documented.append(name)
    assert sorted(documented) == sorted(names)
