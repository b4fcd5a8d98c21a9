"""--help is written from the configs' own declarations, without the imports that take seconds."""

import subprocess
import sys
from typing import get_args

import pytest

from burnish import GRPOConfig
from burnish.algorithms.selection import MEASURES
from burnish.cli import main
from burnish.cli.commands import METHODS
from burnish.cli.help import method_help
from burnish.objectives.surrogates import Divergence

EVERY_HELP = """
import sys
from burnish.cli import COMMANDS, main

assert not any(main([name, "--help"]) for name in COMMANDS)
sys.exit(", ".join({"torch", "transformers", "numpy", "datasets"} & sys.modules.keys()) or None)
"""


@pytest.mark.parametrize("name", METHODS)
def test_the_help_is_what_the_real_config_would_give(name, capsys):
    command = METHODS[name]
    assert main([name, "--help"]) == 0
    expected = method_help(name, command.summary, command.extras, command.config, command.highlights)
    assert capsys.readouterr().out == f"{expected}\n"


@pytest.mark.parametrize(("option", "values"), [("divergence_type", get_args(Divergence)), ("group_filter", MEASURES)])
def test_a_help_text_lists_all_the_values_of_a_table_that_it_cannot_import(option, values):
    assert all(value in GRPOConfig.__dataclass_fields__[option].metadata["help"] for value in values)


def test_no_help_imports_a_heavy_library():
    result = subprocess.run([sys.executable, "-c", EVERY_HELP], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
