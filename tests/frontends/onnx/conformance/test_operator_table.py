import runpy

from paths import ROOT


def test_the_table_of_operators_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "operator_table.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/operator_table.py"
