"""DeepSpeed's and accelerate's settings, on two real processes, give the update of one."""

import json
import os
import sys

import pytest
import torch
from launched import running
from plain import distance
from ranks import on_ranks
from safetensors.torch import load_file
from spread import assert_same, build, save_models, trained
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

ACCELERATES = "distributed_type: DEEPSPEED\nnum_processes: 2\ndeepspeed_config:\n  deepspeed_config_file: ds.json\n"


def config(stage, **zero):
    keys = {"gradient_clipping": "auto", "train_batch_size": 8, "bf16": {"enabled": "auto"}}
    return keys | {"zero_optimization": {"stage": stage, "overlap_comm": True, **zero}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("models"))


@pytest.mark.parametrize(
    ("options", "variables"),
    [
        ({"deepspeed": config(3)}, {}),
        ({"deepspeed": config(2, offload_optimizer={"device": "cpu"})}, {}),
        ({}, {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}),
    ],
    ids=["stage 3", "stage 2 with offload", "accelerate's variables"],
)
def test_a_deepspeed_config_shards_and_gives_the_update_of_one_process(root, options, variables):
    def work():
        os.environ.update(variables)
        trainer = build(root, "sft", **options)
        assert all(isinstance(parameter, DTensor) for parameter in trainer.model.parameters())
        return trained(trainer)

    found, expected = on_ranks(2, work), trained(build(root, "sft"))
    for each in found:
        assert_same(each, expected)


def test_a_model_that_device_map_has_spread_is_sharded(root, tmp_path):
    places = dict.fromkeys(("model.embed_tokens", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"), "cpu")

    def work():
        options = {"device_map": places | {"model.layers.0": "disk"}, "offload_folder": tmp_path / os.environ["RANK"]}
        model = AutoModelForCausalLM.from_pretrained(root / "model", **options)
        return trained(build(root, "sft", fsdp="full_shard", given={"model": model}))

    for each in on_ranks(2, work):
        assert_same(each, trained(build(root, "sft")))


def test_the_command_starts_the_ranks_of_an_accelerate_config(root, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": "abcdefgh"[n:] * 2}) + "\n" for n in range(8)))
    (tmp_path / "ds.json").write_text(json.dumps(config(3)))
    (tmp_path / "zero.yaml").write_text(ACCELERATES)

    def update(folder, *flags):
        words = "--dataset_name rows.jsonl --use_cpu --bf16 false --optim sgd --learning_rate 0.1 --max_steps 2"
        command = [sys.executable, "-m", "burnish", "sft", "--model_name_or_path", root / "model", *words.split()]
        with running([*command, "--output_dir", folder, *flags], tmp_path) as job:
            assert job.finish() == 0, job.output()
        before, after = (load_file(place / "model.safetensors") for place in (root / "model", tmp_path / folder))
        return torch.cat([(after[name] - before[name]).flatten() for name in before]), job.output()

    found, said = update("two", "--accelerate_config", "zero.yaml", "--per_device_train_batch_size", "4")
    assert said.count('read as fsdp="full_shard"') == 1 and "sharded over 2 ranks" in said
    assert distance(found, update("one")[0]) < 1e-4
