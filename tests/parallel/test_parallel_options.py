"""Every spelling of a layout, in options and in accelerate's variables, becomes the same `Parallel`."""

import json
import os

import pytest
from accelerate import ParallelismConfig
from spread import build, save_models
from transformers import TrainingArguments

from burnish import InputError, Parallel, SFTConfig, SFTTrainer
from burnish.configs import parallel
from burnish.distributed.world import World

SHARDED, KEPT = Parallel(shard=True), Parallel(shard=True, reshard_after_forward=False)
OFFLOADED = Parallel(shard=True, cpu_offload=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, Parallel()),
        ({"fsdp": ""}, Parallel()),
        ({"fsdp": "false", "fsdp_config": {"cpu_offload": True}}, Parallel()),
        ({"fsdp": True}, SHARDED),
        ({"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": 1, "backward_prefetch": "backward_pre"}}, SHARDED),
        ({"fsdp": ["full_shard", "offload"]}, OFFLOADED),
        ({"fsdp": True, "fsdp_config": '{"fsdp_offload_params": "true"}'}, OFFLOADED),
        ({"fsdp": "shard_grad_op"}, KEPT),
        ({"fsdp": True, "fsdp_config": {"reshard_after_forward": False}}, KEPT),
        ({"fsdp": True, "fsdp_config": {"reshard_after_forward": "SHARD_GRAD_OP"}}, KEPT),
        ({"fsdp": "no_shard"}, Parallel(shard=False)),
        ({"fsdp": "hybrid_shard", "fsdp_config": {"replicas": 2}}, Parallel(shard=True, replicas=2)),
        ({"parallelism_config": ParallelismConfig(dp_shard_size=2, tp_size=2)}, Parallel(shard=True, tensor=2)),
        ({"pipeline_parallel_size": 2, "learner_backend": "megatron"}, Parallel(pipeline=2, engine="megatron")),
    ],
)
def test_options(options, expected):
    assert SFTConfig(**options).parallelism == expected


def test_a_json_file_and_plain_training_arguments(tmp_path, monkeypatch):
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "false")  # which transformers sets, so that it is put back
    (path := tmp_path / "fsdp.json").write_text(json.dumps({"cpu_offload": True}))
    assert SFTConfig(fsdp=True, fsdp_config=str(path)).parallelism == OFFLOADED
    assert SFTConfig.from_arguments(TrainingArguments(fsdp=True, fsdp_config=str(path))).parallelism == OFFLOADED


def test_hybrid_sharding_keeps_a_replica_on_each_machine(monkeypatch):
    monkeypatch.setattr(parallel, "world", lambda: World(size=24, local_size=8, num_machines=3))
    assert SFTConfig(fsdp="hybrid_shard").parallelism == Parallel(shard=True, replicas=3)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"FSDP_SHARDING_STRATEGY": "FULL_SHARD", "FSDP_OFFLOAD_PARAMS": "true"}, OFFLOADED),
        ({"FSDP_SHARDING_STRATEGY": "2", "FSDP_RESHARD_AFTER_FORWARD": "true"}, KEPT),
        ({"FSDP_VERSION": "2", "FSDP_RESHARD_AFTER_FORWARD": "false"}, KEPT),
        ({"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_DP_SHARD_SIZE": "2"}, SHARDED),
    ],
)
def test_what_accelerate_passes(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", os.environ | {"ACCELERATE_USE_FSDP": "true"} | variables)
    assert SFTConfig().parallelism == expected


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"fsdp": "full_shards"}, "no setting 'full_shards'"),
        ({"fsdp": "full_shard no_shard"}, "both full_shard and no_shard"),
        ({"fsdp": "no_shard offload"}, "offload only"),
        ({"fsdp": True, "fsdp_config": {"xla": True}}, r"fsdp_config\['xla'\]=True is not supported"),
        ({"fsdp": True, "fsdp_config": {"ofload": True}}, "ofload.*cpu_offload"),
        ({"fsdp": True, "fsdp_config": {"replicas": 0}}, "replicas.*1 or more"),
        ({"fsdp": True, "fsdp_config": "missing.json"}, "Cannot read fsdp_config"),
        ({"parallelism_config": {"cp_size": 2}}, "cp_size is not supported"),
        ({"learner_backend": "jax"}, "'torch', 'megatron'"),
    ],
)
def test_refusals(options, complaint):
    with pytest.raises(InputError, match=complaint):
        SFTConfig(**options)


def test_too_few_processes_are_refused_before_anything_is_loaded(tmp_path):
    with pytest.raises(InputError, match="multiple of 2 processes, not 1"):
        SFTTrainer(tmp_path / "missing", SFTConfig(tensor_parallel_size=2))


def test_fsdp_config_can_ask_for_activation_checkpointing(tmp_path):
    root = save_models(tmp_path)
    asked = build(root, "sft", fsdp=True, fsdp_config={"activation_checkpointing": True})
    assert asked.learner.memory.planner.options.activation_checkpointing
    assert not build(root, "sft", fsdp=True).learner.memory.planner.options.activation_checkpointing
