"""Every way of steering gives TRL's update, and one process's on several, also where the weights are sharded."""

from pathlib import Path

import pytest
import torch
from plain import distance, flat_weights
from ranks import on_ranks
from steered import (
    OPTIONS,
    ROWS,
    SHAPES,
    STEERED,
    Builder,
    check_prepared_rows,
    check_steering,
    clamp,
    edited,
    flip_when_accumulated,
    freeze,
    on,
    shrink,
    unfreeze,
)
from tiny import save_lettered
from transformers import AutoModelForCausalLM

import burnish

PARALLEL = [{}, {"fsdp": "full_shard"}, {"tensor_parallel_size": 2}]


class Own(burnish.SFTTrainer):
    def save_model(self, output_dir=None, _internal_call=False):
        if self.is_fsdp_enabled:
            self.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        state = self.accelerator.get_state_dict(self.model)
        super().save_model(output_dir, _internal_call)
        self.accelerator.wait_for_everyone()
        self.accelerator.save(state, Path(output_dir, "own.pt"))

    def log(self, logs, start_time=None):
        ranks = self.accelerator.gather_for_metrics(torch.ones(1))
        super().log(logs | {"ranks": float(ranks.sum())}, start_time)


@pytest.mark.parametrize("parallel", PARALLEL, ids=str)
def test_two_ranks_are_steered_as_one_process_is(parallel, tmp_path):
    folder = save_lettered(tmp_path / "model")

    def run(size, more):
        options = OPTIONS | {"save_strategy": "steps", "save_steps": 2, "max_steps": 4} | more
        options["per_device_train_batch_size"] = 2 // size * more.get("tensor_parallel_size", 1)

        def work():
            callbacks = [on("on_step_begin", freeze, 1), on("on_step_begin", unfreeze, 2), on("on_step_end", shrink, 1)]
            callbacks.append(on("on_train_begin", flip_when_accumulated))
            args = burnish.SFTConfig(str(tmp_path / str(size)), **options)
            trainer = Own(edited(folder, clamp), args, train_dataset=ROWS, callbacks=callbacks)
            if trainer.is_world_process_zero():  # as programs add a callback that reports
                trainer.add_callback(on("on_step_end", lambda *_: burnish.SFTTrainer.log(trainer, {"note": 1})))
            trainer.train()
            first = torch.cat([each.flatten() for each in trainer.accelerator.get_state_dict(trainer.model).values()])
            trainer.train(resume_from_checkpoint=tmp_path / str(size) / "checkpoint-2")
            return first, trainer.is_fsdp_enabled, trainer.state.log_history[-1]["ranks"]

        (weights, is_sharded, ranks), *_ = on_ranks(size, work)
        assert (is_sharded, ranks) == (bool(more), size)
        return weights - start

    start = flat_weights(AutoModelForCausalLM.from_pretrained(folder))
    assert distance(run(2, parallel), run(1, {})) < 1e-4
    saved = tmp_path / "2/checkpoint-4"
    own = torch.cat([tensor.flatten() for tensor in torch.load(saved / "own.pt").values()])
    assert torch.equal(flat_weights(AutoModelForCausalLM.from_pretrained(saved)), own)


def test_a_layer_that_was_sharded_frozen_cannot_be_unfrozen(tmp_path):
    folder = save_lettered(tmp_path / "model")

    def work():
        args = burnish.SFTConfig(str(tmp_path / "out"), **OPTIONS, fsdp="full_shard")
        callbacks = [on("on_step_begin", unfreeze, 1)]
        with pytest.raises(burnish.InputError, match="freeze it in on_train_begin"):
            burnish.SFTTrainer(edited(folder, freeze), args, train_dataset=ROWS, callbacks=callbacks).train()

    on_ranks(2, work)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return Builder(tmp_path_factory.mktemp("steered"))


@pytest.mark.parametrize("name", STEERED)
def test_the_update_is_trls(build, name):
    check_steering(build, name)


@pytest.mark.parametrize("shape", SHAPES)
def test_prepared_rows_are_trls(build, shape):
    check_prepared_rows(build, shape)
