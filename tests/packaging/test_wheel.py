"""What the wheel holds and declares. Nothing is installed here."""

import email
import re
import sys
import zipfile
from importlib.metadata import packages_distributions

import pytest
from packaging.metadata import Metadata
from packaging.utils import canonicalize_name

import narrowcast as nc
from narrowcast.cli import main


@pytest.fixture(scope="module")
def files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def about(files, name):
    return files[f"narrowcast-{nc.__version__}.dist-info/{name}"]


def test_it_holds_the_whole_package_and_nothing_else(files, clone):
    source = [path for path in (clone / "src" / "narrowcast").rglob("*") if path.is_file()]
    expected = {path.relative_to(clone / "src").as_posix() for path in source}
    assert {name for name in files if ".dist-info/" not in name} == expected
    assert "narrowcast/py.typed" in expected


def test_its_metadata(files, clone):
    metadata = Metadata.from_email(about(files, "METADATA"), validate=True)
    assert str(metadata.version) == nc.__version__
    assert metadata.description_content_type == "text/markdown"
    assert about(files, "licenses/LICENSE") == (clone / "LICENSE").read_bytes()
    assert email.message_from_bytes(about(files, "WHEEL"))["Tag"] == "py3-none-any"


def test_it_declares_all_that_it_imports(files):
    code = "\n".join(text.decode() for name, text in files.items() if name.endswith(".py"))
    statement = r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?(?:$|  #))"
    imported = {"".join(found) for found in re.findall(statement, code, re.MULTILINE)}
    imported -= {*sys.stdlib_module_names, "narrowcast"}
    assert {"numpy", "ml_dtypes", "google"} <= imported

    required = Metadata.from_email(about(files, "METADATA")).requires_dist
    extras = [{"extra": "dask"}, {"extra": "torch"}]
    for_users = [x for x in required if not x.marker or any(map(x.marker.evaluate, extras))]
    declared = {canonicalize_name(name) for x in for_users for name in (x.name, *x.extras)}
    providers = packages_distributions()
    for module in imported:
        assert declared & set(map(canonicalize_name, providers.get(module, [module]))), module


def test_nothing_says_to_install_it_by_name(clone):
    """It is not on PyPI, where that name would find nothing, or a stranger's package."""
    for path in [*clone.rglob("*.md"), *(clone / "src").rglob("*.py")]:
        assert not re.search(r"narrowcast\[|pip install\W+narrowcast", path.read_text("utf-8")), (
            path
        )


def test_the_command_has_the_same_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"narrowcast {nc.__version__}\n"
