"""Each of TRL's public names is at its path under `burnish`, or importing it says what to write instead."""

import ast
import inspect
import pickle
import pydoc
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import trl
import trl.chat_template_utils
import trl.data_utils

import burnish
from burnish.trl_helpers.paths import PATHS
from burnish.trl_helpers.remedies import INTERNAL, REMEDIES

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
TRL = Path(trl.__file__).parent


def imported(path, name):
    """What an import statement gives, or its error. Unlike `getattr`, it hides an `AttributeError`'s message."""
    found = {}
    exec(f"from {path} import {name}", found)
    return found[name]


def defined_in(file):
    """The names that a module lists in `__all__`, or else its public definitions. Reading it spares its imports."""
    body = ast.parse(file.read_text()).body
    for node in body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    names = [node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    if file.name == "__init__.py":
        names += [a.asname or a.name for n in body if isinstance(n, ast.ImportFrom) and n.level == 1 for a in n.names]
    return [name for name in names if not name.startswith("_")]


def public_names():
    for path in ("", ".models", ".rewards", ".scripts", ".trainer"):
        yield from ((path, name) for name in import_module(f"trl{path}").__all__)
    for module in ("data_utils", "chat_template_utils", "trainer.callbacks", "experimental.merge_model_callback"):
        yield from ((f".{module}", name) for name in defined_in(TRL / f"{module.replace('.', '/')}.py"))
    for file in TRL.glob("experimental/*/__init__.py"):
        names = defined_in(file)
        assert names
        yield from ((f".experimental.{file.parent.name}", name) for name in names)


def test_each_of_trls_names_is_served_or_has_its_own_remedy():
    served, refused = set(), set()
    for path, name in public_names():
        try:
            found = imported(f"burnish{path}", name)
        except ImportError as error:
            assert any(remedy in str(error) for remedy in REMEDIES.values()), (path, name, error)
            refused.add(name)
        else:
            assert found.__name__.rpartition(".")[2] == name
            served.add(name)
    assert {"pack_dataset", "sft_trainer", "GKDTrainer"} <= served and {"GOLDTrainer"} <= refused
    assert set(trl.__all__) - served == {"WeaveCallback"}


def test_the_table_has_only_what_is_there():
    for path, names in PATHS.items():
        assert [imported(path, name).__name__ for name in names] == names
        assert not REMEDIES.keys() & names
    assert not REMEDIES.keys() & dir(burnish)


def test_helpers_have_trls_signatures():
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    compared = set()
    for path, names in PATHS.items():
        for name in names:
            if (ours := imported(path, name)).__module__.startswith("burnish.trl_helpers"):
                assert parameters(ours) == parameters(imported(path.replace("burnish", "trl"), name)), name
                compared.add(name)
    assert {"BEMACallback", "parse_response", "apply_chat_template", "pad"} <= compared


@pytest.mark.parametrize(
    ("path", "name", "said"),
    [
        ("burnish", "DataCollatorForCompletionOnlyLM", "assistant_only_loss=True"),
        ("burnish", "setup_chat_format", "clone_chat_template"),
        ("burnish", "get_kbit_device_map", "Leave device_map out"),
        ("burnish.experimental.ppo", "AutoModelForCausalLMWithValueHead", "value_model"),
        ("burnish.trainer", "ConstantLengthDataset", "packing=True"),
        ("burnish.core", "LengthSampler", "random.randrange"),
        ("burnish.extras.profiling", "profiling_decorator", "each log entry"),
        ("burnish.trainer.utils", "RepeatSampler", INTERNAL),
        ("burnish.trainer.ppo_trainer", "PPOTrainer", "exports every trainer"),
        ("burnish", "SFTTrainr", "cannot import name 'SFTTrainr'"),
    ],
)
def test_an_import_that_fails_says_why(path, name, said):
    with pytest.raises(ImportError) as raised:
        imported(path, name)
    assert said in str(raised.value)


@pytest.mark.parametrize("path", ["burnish", "burnish.trainer.utils"])
def test_tools_see_an_ordinary_module(path):
    module, starred = import_module(path), {}
    assert not hasattr(module, "setup_chat_format") and not hasattr(module, "__wrapped__")
    with pytest.raises(AttributeError, match="clone_chat_template"):
        module.setup_chat_format  # noqa: B018
    exec(f"from {path} import *", starred)
    assert starred.keys() - {"__builtins__"} == set(module.__all__) <= dict(inspect.getmembers(module)).keys()
    assert "get_peft_config" in pydoc.plain(pydoc.render_doc(module))
    assert pickle.loads(pickle.dumps(module.get_peft_config)) is burnish.get_peft_config
    assert find_spec(path) and find_spec("burnish.nothing") is None and find_spec("json.set_seed") is None


def test_a_path_holds_what_trls_module_imports():
    assert imported("burnish.trainer.grpo_trainer", "GRPOConfig") is burnish.GRPOConfig


def test_paths_and_remedies_need_no_torch():
    code = """import sys, burnish, burnish.trainer.sft_trainer
assert burnish.models.utils.__all__ and "torch" not in sys.modules
from burnish import setup_chat_format"""
    last_line = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert last_line == f"ImportError: burnish has no setup_chat_format. {REMEDIES['setup_chat_format']}"
