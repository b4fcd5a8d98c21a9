"""Two ranks that sample on stand-in vLLM servers."""

import pytest
import torch
from algorithms.test_every_method import ASKED
from ranks import on_ranks
from resuming import trained, weights
from training import test_vllm_runs
from training.test_staleness import logged
from training.test_vllm_runs import KINDS, assert_on_policy, dying, grpo, on

from burnish.errors import SamplerLostError

runs, serve = test_vllm_runs.runs, test_vllm_runs.serve  # fixtures


@KINDS
def test_two_ranks_sample_their_shares_and_train_as_one_though_a_server_dies(runs, serve, tmp_path, lora):
    options = {"optim": "sgd", "learning_rate": 0.1, "per_device_train_batch_size": 16}
    expected = weights(trained(lambda: grpo(runs, on(serve()) | options, lora=lora)))
    lost, other = dying(serve(), after=3), serve()
    options |= on(lost, other) | {"per_device_train_batch_size": 8, "output_dir": str(tmp_path)}
    for found in on_ranks(2, lambda: weights(trained(lambda: grpo(runs, options, lora=lora)))):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert len(lost.requests) > len(lost.answered) >= 3


def test_a_later_rank_waits_for_a_restarted_server_and_both_stop_when_it_is_gone(runs, serve, tmp_path):
    server = serve()

    def fail(_):
        if len(server.answered) == 2 and len(server.requests) <= 4:
            server.forget()
        elif len(server.answered) >= 8:
            server.kill()

    server.on_token = fail
    options = {"per_device_train_batch_size": 4, "max_steps": 9, "vllm_server_timeout": 5, "output_dir": str(tmp_path)}

    def work():
        trainer = grpo(runs, on(server) | options)
        with pytest.raises(SamplerLostError, match="Stopped after step"):
            trainer.train()
        assert_on_policy(trainer)
        return trainer.state.global_step

    first, second = on_ranks(2, work)
    assert first == second >= 2 and (tmp_path / f"checkpoint-{first}").is_dir()


@KINDS
def test_two_sharded_ranks_sample_ahead_and_evaluate(runs, serve, tmp_path, lora):
    options = on(serve(), serve()) | {"max_staleness": 2, "max_steps": 5, "eval_strategy": "steps", "eval_steps": 2}
    options |= {"fsdp": "full_shard", "output_dir": str(tmp_path)}

    def work():
        trainer = grpo(runs, options, lora=lora, eval_dataset=ASKED[:2])
        trainer.train()
        gaps = [e.get("eval_sampling/sampling_logp_difference/max") for e in trainer.state.log_history]
        return logged(trainer, "staleness/max"), [gap for gap in gaps if gap is not None]

    (ages, gaps), others = on_ranks(2, work)
    assert (ages, gaps) == others
    assert 1 <= max(ages) <= 2 and len(gaps) >= 2 and max(gaps) < 1e-3
