"""Older spellings are refused, all of one call's at once, and each with a remedy that today's TRL also takes."""

import copy
import dataclasses
import inspect
import pickle
import re

import pytest
import trl
from trl_surface import PATHS

import burnish
from burnish import DPOConfig, DPOTrainer, GRPOConfig, InputError, ModelConfig, SFTConfig, SFTTrainer, TrlParser
from burnish.cli import main
from burnish.configs import unknown

RECIPE = """model_name_or_path: some/model
torch_dtype: bfloat16
max_seq_length: 2048
warmup_ratio: 0.1
max_steps: many
do_predict: true
"""


def faults(build, **options):
    with pytest.raises(InputError) as caught:
        build(**options)
    heading, *lines = str(caught.value).split("\n- ")
    assert heading == f"{len(lines)} options need a change:"
    return lines


def test_a_config_names_every_old_spelling_and_refused_value():
    old = {"warmup_ratio": 0.1, "max_seq_length": 9, "evaluation_strategy": "no", "torch_dtype": "auto", "sed": 1}
    assert faults(SFTConfig, **old, do_predict=True, debug="", learning_rate=1e-4) == [
        "SFTConfig has no option warmup_ratio. Give its value to warmup_steps, which below 1 is a share of the run.",
        "SFTConfig has no option max_seq_length. Use max_length.",
        "SFTConfig has no option evaluation_strategy. Use eval_strategy.",
        'SFTConfig has no option torch_dtype. Give it as the key "dtype" of model_init_kwargs.',
        "SFTConfig has no option sed. Did you mean seed?",
        "do_predict=True is not supported. Leave it out, and give the test rows to evaluate().",
    ]


def test_a_config_names_every_bad_value():
    lines = faults(SFTConfig, do_predict=True, learning_rate=-1, max_length=0)
    assert {line.partition("=")[0] for line in lines} == {"do_predict", "learning_rate", "max_length"}


@pytest.mark.parametrize(
    ("cls", "name", "said"),
    [
        (DPOConfig, "max_prompt_length", "max_length limits the prompt and the completion together"),
        (GRPOConfig, "max_prompt_length", "filter long prompts"),
        (ModelConfig, "torch_dtype", "Use dtype"),
        (ModelConfig, "trust_remote_code", "the trainer's config"),
    ],
)
def test_the_remedy_suits_the_class_and_the_error_is_still_a_type_error(cls, name, said):
    with pytest.raises(TypeError, match=f"^{cls.__name__} has no option {name}.*{said}"):
        cls(**{name: 1})


@pytest.mark.parametrize("method", PATHS)
def test_every_trainer_explains_its_keywords(method):
    trainer, config = faults(getattr(burnish, f"{method}Trainer"), tokenizer=None, max_steps=3)
    assert trainer == f"{method}Trainer takes no argument tokenizer. Use processing_class."
    assert config == f"{method}Trainer takes no argument max_steps. Use the config's max_steps."


def test_old_keywords_are_explained_through_a_subclass_that_takes_its_own():
    class Mine(SFTTrainer):
        def __init__(self, *arguments, **options):
            options.pop("mine")
            super().__init__(*arguments, **options)

    assert faults(Mine, model="absent", mine=1, max_seq_length=9, packing=True) == [
        "Mine takes no argument max_seq_length. Use the config's max_length.",
        "Mine takes no argument packing. Use the config's packing.",
    ]
    assert "Use the config's beta." in faults(DPOTrainer, model="absent", beta=0.1, max_prompt_length=9)[0]


def test_a_config_keeps_its_signature_and_can_be_extended_and_copied():
    class Mine(SFTConfig):
        def __init__(self, warmup_ratio, **options):
            super().__init__(warmup_steps=warmup_ratio, **options)

    assert list(inspect.signature(SFTConfig).parameters) == [field.name for field in dataclasses.fields(SFTConfig)]
    assert Mine(warmup_ratio=0.5, seed=3).get_warmup_steps(10) == 5
    assert pickle.loads(pickle.dumps(copy.deepcopy(SFTConfig(seed=3)))).seed == 3


def test_a_recipe_and_its_flags_get_one_message(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text(RECIPE)
    words = ["--config", "run.yaml", "--evaluation_strategy", "no"]
    in_script = faults(TrlParser((SFTConfig, ModelConfig)).parse_args_and_config, args=words)
    assert main(["sft", *words]) == 2
    assert set(capsys.readouterr().err.strip().split("\n- ")[1:]) == set(in_script)
    assert len(in_script) == 6
    assert "Unknown option torch_dtype (line 2 of run.yaml). Use dtype." in in_script
    assert "Unknown option --evaluation_strategy. Use --eval_strategy." in in_script


def test_every_remedy_names_options_that_trl_has():
    classes = (trl.SFTConfig, trl.DPOConfig, trl.GRPOConfig, trl.RLOOConfig, trl.ModelConfig, trl.RLOOTrainer)
    classes += (trl.DatasetMixtureConfig,)
    known = {name for cls in classes for name in inspect.signature(cls).parameters}
    named = set(re.findall(r"{(\w+)}", str(list(unknown._REMEDIES.values()))))
    assert named - known == {"max_new_tokens"}  # of its experimental trainers
