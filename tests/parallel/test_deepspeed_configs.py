"""A DeepSpeed config becomes a `Parallel`, and a key that would change the update is refused by name."""

import json
import os
from argparse import Namespace

import pytest
from accelerate.commands.launch import launch_command_parser
from accelerate.utils.launch import prepare_deepspeed_cmd_env

from burnish import InputError, Parallel, SFTConfig

SHARDED, KEPT = Parallel(shard=True), Parallel(shard=True, reshard_after_forward=False)
OFFLOADED = Parallel(shard=True, cpu_offload=True)
CPU = {"device": "cpu", "pin_memory": True}
USUAL = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "zero_optimization": {"stage": 3, "overlap_comm": True, "sub_group_size": 1e9, "reduce_bucket_size": "auto"},
    **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping", "train_batch_size"), "auto"),
    "steps_per_print": 2000,
    "wall_clock_breakdown": False,
}


@pytest.mark.parametrize(
    ("zero", "expected"),
    [
        ({"stage": 0, "offload_optimizer": CPU}, Parallel(shard=False)),
        ({"stage": 1}, KEPT),
        ({"stage": 2, "offload_param": CPU}, KEPT),
        ({"stage": 2, "cpu_offload": True}, Parallel(shard=True, reshard_after_forward=False, cpu_offload=True)),
        ({"stage": 3, "offload_optimizer": {"device": "none"}}, SHARDED),
        ({"stage": 3, "offload_optimizer": CPU}, OFFLOADED),
        ({"stage": 3, "offload_param": CPU}, OFFLOADED),
    ],
)
def test_stages_and_offloading(zero, expected):
    assert SFTConfig(deepspeed={"zero_optimization": zero}).parallelism == expected


def test_a_usual_file_gets_one_notice(tmp_path, caplog):
    (path := tmp_path / "ds.json").write_text(json.dumps(USUAL))
    args = SFTConfig(deepspeed=str(path))
    assert (args.parallelism, args.deepspeed, args.deepspeed_plugin) == (SHARDED, str(path), None)
    assert caplog.messages == ['burnish does not run DeepSpeed. Its config is read as fsdp="full_shard".']


def test_values_are_accepted_only_while_they_agree_with_the_options():
    keys = {"train_batch_size": 6, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}
    keys |= {"gradient_clipping": 0.5, "bf16": {"enabled": False}, "optimizer": {"type": "Adam"}}
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "max_grad_norm": 0.5}
    assert SFTConfig(deepspeed=USUAL | keys, bf16=False, learning_rate=1e-3, **options).parallelism == SHARDED
    with pytest.raises(InputError, match="6 options need a change") as caught:
        SFTConfig(deepspeed=USUAL | keys)
    assert "deepspeed's gradient_clipping is 0.5, but max_grad_norm is 1.0" in str(caught.value)


@pytest.mark.parametrize(
    ("keys", "options", "complaint"),
    [
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": "auto"}}}, {}, "^deepspeed's scheduler"),
        ({"optimizer": {"type": "Lamb"}}, {}, "optimizer.type='Lamb' is not supported"),
        ({}, {"weight_decay": 0.1}, "decay on biases"),
        ({}, {"optim": "sgd"}, "optimizer is Adam"),
        ({"fp16": {"enabled": True}}, {}, "fp16.enabled is True, but fp16 is False"),
        ({"zero_optimization": {"stage": 4}}, {}, "stage=4 is not valid"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, {}, "offload_param.device='nvme'"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, {}, "zero_quantized_gradients=True is not"),
        ({"gradient_cliping": 1.0}, {}, "gradient_cliping=1.0 is not supported"),
        ({}, {"fsdp": True}, "both DeepSpeed and FSDP"),
    ],
)
def test_refusals(keys, options, complaint):
    with pytest.raises(InputError, match=complaint):
        SFTConfig(deepspeed=USUAL | keys, **options)


def test_clipping_that_the_config_does_not_ask_for_is_pointed_out(caplog):
    SFTConfig(deepspeed={"zero_optimization": {"stage": 2}}, max_grad_norm=0)
    assert "clips" not in caplog.text
    SFTConfig(deepspeed={"zero_optimization": {"stage": 2}})
    assert "burnish clips to max_grad_norm=1.0" in caplog.text


@pytest.fixture
def launch(monkeypatch):
    """Sets the variables that accelerate's own code makes of these flags."""
    monkeypatch.setattr("accelerate.utils.launch.is_port_in_use", lambda _: False)

    def set_variables(flags):
        common = "--use_deepspeed --num_processes 1 --num_machines 1 --mixed_precision bf16"
        parsed = launch_command_parser().parse_args(f"{common} {flags} script.py".split())
        given = Namespace(**vars(parsed), deepspeed_fields_from_accelerate_config="")
        monkeypatch.setattr(os, "environ", prepare_deepspeed_cmd_env(given)[1])

    return set_variables


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", KEPT),
        ("--zero_stage 3 --gradient_accumulation_steps 1 --gradient_clipping 1.0", SHARDED),
        ("--zero_stage 3 --offload_optimizer_device cpu", OFFLOADED),
        ("--zero_stage 3 --deepspeed_config_file ds.json", OFFLOADED),
    ],
)
def test_what_accelerate_passes(launch, flags, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": "auto", "offload_param": CPU}}))
    launch(flags)
    assert SFTConfig().parallelism == expected


def test_accelerates_accumulation_must_agree_and_its_fp16_is_not_followed(launch, caplog):
    launch("--gradient_accumulation_steps 4 --mixed_precision fp16")
    SFTConfig(gradient_accumulation_steps=4)
    assert "mixed_precision=fp16 has no effect" in caplog.text
    with pytest.raises(InputError, match="gradient_accumulation_steps is 4"):
        SFTConfig()
