import runpy

from paths import ROOT

SCRIPT = ROOT / "scripts/make_coefficients.py"


def test_the_generated_module_is_current():
    script = runpy.run_path(str(SCRIPT))
    assert script["module_text"]() == script["MODULE"].read_text(), f"run {SCRIPT.name}"
