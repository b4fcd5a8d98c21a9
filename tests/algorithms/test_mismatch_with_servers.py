"""The corrections in runs that sample on a stand-in for a vLLM server."""

import pytest
from corrected import assert_weighed, between, last_step, logprobs_of, twin
from plain import distance
from resuming import Runs
from transformers import AutoModelForCausalLM
from vllm_stand_in import StandIn

from burnish import InputError

SHORT = {"max_steps": 2, "logging_steps": 1, "save_steps": 0, "per_device_train_batch_size": 8, "temperature": 0.7}
PLAIN = {"beta": 0.0, "entropy_coef": 0.0}
FILTERED = {"top_k": 12, "top_p": 0.6}
GAP = "sampling/sampling_logp_difference/max"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("mismatch"))


def served(runs, case, options, **flags):
    with StandIn(runs.model, **flags) as server:
        where = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}
        return last_step(runs(case, SHORT | where | options))


def test_a_servers_error_is_weighed_out_unless_that_is_turned_off(runs):
    step = served(runs, "grpo", PLAIN | {"vllm_importance_sampling_clip_max": 1.02}, noise=0.02)
    assert_weighed(step, lambda s: s.ratio.prod() * between(s.ratio.prod(), 0, 1.02))

    step = served(runs, "grpo", PLAIN | {"vllm_importance_sampling_correction": False}, noise=0.02)
    assert distance(step.gradient, twin(step, lambda s: s.weights * s.advantages)) < 1e-4
    assert step.logs[GAP] > 0.01


@pytest.mark.parametrize(("case", "options"), [("rloo", {}), ("ppo", {"num_ppo_epochs": 1})])
def test_rloo_and_ppo_are_corrected_too(runs, case, options):
    assert_weighed(
        served(runs, case, options, noise=0.02), lambda s: s.ratio.prod() * (len(s.ratio) if case == "rloo" else 1)
    )


def test_a_stale_sample_from_a_server_is_weighed_once_among_the_tokens_that_were_left(runs):
    step = served(runs, "grpo", PLAIN | FILTERED | {"max_staleness": 1}, sampling_mask=True, noise=0.02)
    assert_weighed(step, lambda s: s.ratio.clamp(max=2))


def test_under_filters_the_policy_the_old_and_the_reference_share_the_servers_tokens(runs):
    options = FILTERED | {"beta": 5.0, "entropy_coef": 0.0, "policy_loss_type": "importance_sampling"}
    reference = AutoModelForCausalLM.from_pretrained(runs.model).requires_grad_(False)

    def pull(s):
        return s.weights * s.ratio * (s.advantages - 5.0 * (s.now - logprobs_of(reference, s.sequence, 0.7)))

    for iterations in (1, 2):
        step = served(runs, "grpo", options | {"num_iterations": iterations}, sampling_mask=True)
        assert all(sequence.candidates.shape[1] < 12 for sequence in step.sequences)
        assert step.logs[GAP] < 1e-4
        assert distance(step.gradient, twin(step, pull)) < 1e-4


def test_filters_need_a_server_that_names_its_tokens_unless_nothing_reads_its_logprobs(runs):
    with pytest.raises(InputError, match="--return-sampling-mask"):
        served(runs, "grpo", FILTERED)
    step = served(runs, "grpo", PLAIN | FILTERED | {"vllm_importance_sampling_correction": False})
    assert distance(step.gradient, twin(step, lambda s: s.weights * s.advantages)) < 1e-4
    assert GAP not in step.logs
