import dataclasses
import importlib
import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
import trl
from trl_surface import CURRENT, PATHS, assert_overrides_are_refused, defaults, differing, signature, surface

import burnish
from burnish import GRPOConfig, InputError, SFTConfig
from burnish.cli.commands import METHODS
from burnish.configs import base, training_arguments
from burnish.configs.options import declarations
from burnish.configs.rules import Refused

SDPO_WORDING = ("reprompt_template", "solution_template", "feedback_template")  # burnish has sentences of its own


@pytest.mark.parametrize("method", PATHS)
def test_every_field_is_classified(method):
    config_class = getattr(burnish, f"{method}Config")
    declared = declarations(config_class)
    assert set(declared) == set(defaults(config_class)) >= set(training_arguments.RULES)
    assert all(each.rule.remedy for each in declared.values() if isinstance(each.rule, Refused))
    assert all(field.metadata["help"] for field in dataclasses.fields(config_class))
    assert next(iter(defaults(config_class))) == "output_dir"


@pytest.mark.parametrize("method", PATHS)
def test_a_config_works_at_its_defaults_and_with_hf_argument_parser(method):
    config_class = getattr(burnish, f"{method}Config")
    [args] = transformers.HfArgumentParser(config_class).parse_args_into_dataclasses(["--seed", "3"])
    assert args.to_dict() == config_class(seed=3).to_dict() == dataclasses.replace(args).to_dict()


@pytest.mark.parametrize("method", PATHS)
def test_every_need_reads_only_what_its_config_has(method):
    """A need is evaluated only for an option that is set, so a misspelt name in one would otherwise wait for a user."""
    config = getattr(burnish, f"{method}Config")()
    for declared in declarations(config).values():
        for needs in declared.needs:
            needs.holds(config)


def test_a_subclass_that_declares_a_field_again_keeps_its_rules():
    @dataclasses.dataclass
    class Mine(GRPOConfig):
        value_clip: float = dataclasses.field(default=0.5, metadata={"help": "Mine."})
        top_k: "int" = 5
        verbose: bool = False
        helper: "NotImported" = None  # noqa: F821

    assert Mine(top_k=None, verbose="very").value_clip == 0.5
    with pytest.raises(InputError, match="top_k=-1 is not valid"):
        Mine(top_k=-1)
    with pytest.raises(InputError, match='value_clip has no effect without advantage_estimator="gae"'):
        Mine(value_clip=0.2)


def test_a_variant_changes_a_default_and_keeps_the_help_and_the_rules():
    ours, grpos = (cls.__dataclass_fields__["max_completion_length"] for cls in (burnish.DPPOConfig, GRPOConfig))
    assert (ours.default, grpos.default, ours.metadata) == (256, 512, grpos.metadata)
    with pytest.raises(InputError, match="max_completion_length=0 is not valid"):
        burnish.DPPOConfig(max_completion_length=0)


def test_the_option_reference_is_up_to_date():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools/option_reference.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "Run tools/option_reference.py."


def test_these_are_all_the_methods_and_each_has_a_command():
    trainers = {f"{method}Trainer" for method in PATHS}
    assert trainers == {name for name in burnish.__all__ if name.endswith("Trainer")} - {"Trainer"}
    assert trainers == {method.trainer.removeprefix("burnish:") for method in METHODS.values()}


@pytest.mark.parametrize(
    ("method", "path"), [*PATHS.items(), ("KTO", ".experimental.kto"), ("Distillation", ".experimental.distillation")]
)
def test_trls_import_path_works_with_the_name_swapped(method, path):
    for name in (f"{method}Config", f"{method}Trainer"):
        assert getattr(importlib.import_module(f"burnish{path}"), name) is getattr(burnish, name)


@pytest.mark.parametrize("method", CURRENT)
def test_fields_and_defaults_are_trls(method):
    ours, theirs = (surface(method, library)["defaults"] for library in ("burnish", "trl"))
    chosen_here = {"torch_compile", "fp16", "activation_offloading", "max_length"}
    assert differing(ours, theirs) <= {*chosen_here, *(SDPO_WORDING if method == "SDPO" else ())}


@pytest.mark.parametrize("method", CURRENT)
def test_signatures_are_trls(method):
    assert surface(method, "burnish")["signature"] == surface(method)["signature"]
    assert signature(getattr(burnish, f"{method}Trainer").train) == signature(trl.SFTTrainer.train)


@pytest.mark.parametrize("method", CURRENT)
def test_an_override_of_any_of_trls_methods_is_refused(method):
    assert_overrides_are_refused(method, surface(method)["methods"])


def test_precision_and_checkpointing_choose_themselves_unless_set():
    unset, chosen = SFTConfig(), SFTConfig(bf16=True, gradient_checkpointing=True)
    assert (unset.bf16, unset.activation_checkpointing, unset.gradient_checkpointing) == (None, None, None)
    assert unset.fp16 is None and SFTConfig(fp16=True).fp16 is True
    assert (chosen.bf16, chosen.activation_checkpointing) == (True, True)
    assert dataclasses.replace(GRPOConfig(), beta=0.1).activation_checkpointing is None


def test_dr_grpo_needs_the_length_that_it_divides_by():
    with pytest.raises(InputError, match="max_completion_length"):
        GRPOConfig(loss_type="dr_grpo", max_completion_length=None)


def test_hf_argument_parser_fills_a_config():
    words = '--bf16 --reward_weights 1 0.5 --scale_rewards False --generation_kwargs {"top_k":3}'.split()  # noqa: SIM905
    [args] = transformers.HfArgumentParser(GRPOConfig).parse_args_into_dataclasses(words)
    assert (args.bf16, args.reward_weights, args.scale_rewards) == (True, [1.0, 0.5], "none")
    assert args.sampling_options()["top_k"] == 3


@pytest.mark.parametrize(
    ("config_class", "name", "value", "remedy"),
    [
        (SFTConfig, "loss_type", "dtf", "nll"),
        (SFTConfig, "fp16", "auto", "True"),
        (SFTConfig, "deepspeed", "absent.json", "a JSON file"),
        (SFTConfig, "do_predict", True, "evaluate"),
        (SFTConfig, "optim", "galore_adamw", "adamw_torch_fused"),
        (SFTConfig, "optim", "schedule_free_adamw", "adamw_torch_fused"),
        (SFTConfig, "accelerator_config", {"gradient_accumulation_kwargs": {"num_steps": 2}}, "accumulation_steps"),
        (SFTConfig, "learning_rate", -1e-5, "0 or more"),
        (SFTConfig, "learning_rate", math.nan, "0 or more"),
        (SFTConfig, "learning_rate", "1e-5", "a number"),
        (SFTConfig, "per_device_train_batch_size", 0, "1 or more"),
        (SFTConfig, "max_steps", 0, "above 0"),
        (SFTConfig, "assistant_only_loss", "false", "True"),
        (SFTConfig, "layout", "trees", "'tree'"),
        (SFTConfig, "model_init_kwargs", "{dtype", "JSON"),
        (GRPOConfig, "vllm_mode", "remote", "server"),
        (GRPOConfig, "loss_type", "cisco", "dr_grpo"),
        (GRPOConfig, "temperature", 0, "above 0"),
        (GRPOConfig, "num_generations", 1, "2 or more"),
        (GRPOConfig, "reward_weights", [1.0, math.inf], "finite"),
        (GRPOConfig, "generation_kwargs", {"num_beams": 2}, "top_p"),
        (GRPOConfig, "generation_kwargs", {"temperature": 0.0}, "above 0"),
    ],
)
def test_a_refusal_names_the_option_and_the_remedy(config_class, name, value, remedy):
    with pytest.raises(InputError, match=f"{name}.*{remedy}"):
        config_class(**{name: value})


def test_options_without_effect_pass_and_the_surprising_ones_say_so(caplog):
    GRPOConfig(use_liger_kernel=True, vllm_model_impl="x", dataloader_num_workers=2, per_device_eval_batch_size=1)
    assert not caplog.messages
    GRPOConfig(num_completions_to_print=2)
    assert "num_completions_to_print has no effect without log_completions" in caplog.text


def test_gkd_says_that_it_packs_no_evaluation_rows(caplog):
    burnish.GKDConfig(eval_packing=True)
    assert "eval_packing=True has no effect" in caplog.text


@pytest.mark.parametrize(
    ("method", "idle", "reader"),
    [
        ("SFT", {"packing_strategy": "wrapped"}, {"packing": True}),
        ("GKD", {"temperature": 2.0, "lmbda": 0.0}, {"seq_kd": True}),
    ],
)
def test_a_tuning_warns_unless_something_reads_it(method, idle, reader, caplog):
    config_class = getattr(burnish, f"{method}Config")
    config_class(**idle, **reader)
    assert not caplog.messages
    config_class(**idle)
    assert f"{next(iter(idle))} has no effect without" in caplog.text


def test_a_field_from_a_newer_transformers_is_refused_only_if_changed(monkeypatch):
    @dataclasses.dataclass
    class Newer(SFTConfig):
        novelty: int = 3

    Newer(novelty=4)  # so far, the subclass's own field
    monkeypatch.setattr(base, "TrainingArguments", Newer)
    Newer()
    with pytest.raises(InputError, match="novelty=4"):
        Newer(novelty=4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8},
        {"per_device_train_batch_size": 4, "steps_per_generation": 6},
        {"per_device_train_batch_size": 4, "generation_batch_size": 32},
    ],
)
def test_generation_batches_are_trls(options):
    ours, theirs = GRPOConfig(**options), trl.GRPOConfig(use_cpu=True, **options)
    assert ours.generation_batch_size == theirs.generation_batch_size
    assert ours.steps_per_generation == theirs.steps_per_generation


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"per_device_train_batch_size": 6}, "gradient_accumulation_steps to 4, or num_generations to 2 or 3 or 6"),
        ({"generation_batch_size": 12}, "generation_batch_size to 8 or 16."),
        ({"per_device_train_batch_size": 1, "steps_per_generation": 9}, "steps_per_generation to 8 or 16"),
        ({"generation_batch_size": 16, "steps_per_generation": 1}, "only one of"),
    ],
)
def test_a_bad_generation_batch_gets_numbers_that_work(options, remedy):
    with pytest.raises(InputError, match=remedy):
        GRPOConfig(**options)


def test_a_hub_token_is_not_reported():
    args = SFTConfig(model_init_kwargs={"token": "hunter2"}, hub_token="hunter2")
    assert "hunter2" not in args.to_json_string() + repr(args) + str(args)
    assert args.model_init_kwargs["token"] == "hunter2"


@pytest.mark.parametrize("method", PATHS)
def test_repr_shows_every_option_and_no_secret(method):
    secrets = {"teacher_model_init_kwargs": {"token": "hunter2"}, "vllm_server_base_url": "http://me:hunter2@127.0.0.1"}
    config_class = getattr(burnish, f"{method}Config")
    shown = repr(config_class(**{name: value for name, value in secrets.items() if hasattr(config_class, name)}))
    assert "hunter2" not in shown
    assert all(f"\n{name}=" in shown for name in defaults(config_class))


def test_importing_the_package_does_not_import_torch():
    code = "import sys, burnish; burnish.Sequence, burnish.__version__; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_export_resolves():
    assert [getattr(burnish, name).__name__ for name in burnish.__all__] == burnish.__all__
