"""tools/check_structure.py finds each kind of fault that `make lint` is to refuse."""

import runpy
from pathlib import Path

import pytest

faults = runpy.run_path(Path(__file__).parents[1] / "tools" / "check_structure.py")["faults"]
OWNER = "class Owner:\n    def __init__(self):\n        self._secret = 1\n\ndef _helper(): ...\n"


def check(folder, **modules):
    (package := folder / "package").mkdir()
    for name, source in modules.items():
        (package / f"{name}.py").write_text(source)
    return faults(package)


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("from package.owner import _helper", "_helper is private"),
        ("def read(owner): return owner._secret", "_secret is private"),
        ("def read(owner): return getattr(owner, '_secret')", "_secret is private"),
        ("class Owner: ...", "Owner is defined in package.other and package.owner"),
    ],
)
def test_a_fault_is_named(tmp_path, source, fault):
    [found] = check(tmp_path, owner=OWNER, other=source)
    assert fault in found


@pytest.mark.parametrize(
    "back", ["if TYPE_CHECKING:\n    from package.a import A", "def f():\n    from package import a"]
)
def test_a_cycle_counts_however_it_is_hidden(tmp_path, back):
    [found] = check(tmp_path, a="import package.b", b=back)
    assert "import each other" in found


def test_a_subclass_may_use_what_it_inherits(tmp_path):
    heir = "from package.owner import Owner\nclass Heir(Owner):\n    def read(self): return self._secret"
    assert not check(tmp_path, owner=OWNER, heir=heir)


def test_a_crowded_folder_is_named(tmp_path):
    [found] = check(tmp_path, **{f"module_{number}": "" for number in range(26)})
    assert "has 26 modules" in found
