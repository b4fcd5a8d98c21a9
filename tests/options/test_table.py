"""The table leaves out no honoured option. `make test-options` runs its cases."""

from pathlib import Path

import pytest
from options.table import GRPO_VARIANTS, ONE_MEANING, PER_METHOD, SHARED, TESTED_ELSEWHERE
from trl_surface import PATHS

import burnish
from burnish.configs.options import honoured_options


@pytest.mark.parametrize("method", PATHS)
def test_every_honoured_option_has_a_case(method):
    reader = "GRPO" if method in GRPO_VARIANTS else method
    covered = {case.option for case in SHARED} | {case.option for case in PER_METHOD if case.setup.method == reader}
    covered |= TESTED_ELSEWHERE.keys() | {option for option, methods in ONE_MEANING.items() if method in methods}
    missing = set(honoured_options(getattr(burnish, f"{method}Config"))) - covered
    assert not missing, f"Add a case for {method} to tests/options/table.py."


@pytest.mark.parametrize("option", TESTED_ELSEWHERE)
def test_a_test_that_the_table_names_exists(option):
    file, name = TESTED_ELSEWHERE[option].split("::")
    assert f"\ndef {name}(" in (Path(__file__).parents[1] / file).read_text()
