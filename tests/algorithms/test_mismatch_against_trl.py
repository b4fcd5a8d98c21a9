"""The correction for vLLM gives TRL's update and TRL's logs, on the same tokens and the same sampler's logprobs."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import trl
from digits import assert_same, build, save_digits, train

import burnish

BOUNDS = {"vllm_importance_sampling_clip_min": 0.6, "vllm_importance_sampling_clip_max": 1.4}
REUSED = {"num_iterations": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_digits(tmp_path_factory.mktemp("digits"))


def rollouts(prompts, trainer):
    """Random digits, under logprobs that are near to the model's. One token of the longer ones is a tool's."""
    found = {"prompt_ids": [], "completion_ids": [], "logprobs": [], "env_mask": []}
    for index, prompt in enumerate(prompts):
        random = np.random.default_rng([int(prompt), index % 4, trainer.state.global_step])
        ids = [*random.integers(1, 11, random.integers(1, 6)).tolist(), 0]
        found["prompt_ids"].append([int(digit) + 1 for digit in prompt])
        found["completion_ids"].append(ids)
        found["logprobs"].append(random.normal(-2.65, 0.3, len(ids)).tolist())
        found["env_mask"].append([int(place != 2 or len(ids) < 5) for place in range(len(ids))])
    return found


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("sequence_mask", {}),
        ("sequence_mask", BOUNDS | REUSED | {"loss_type": "grpo", "importance_sampling_level": "sequence"}),
        ("sequence_truncate", BOUNDS | {"loss_type": "sapo", "beta": 0.3, "off_policy_mask_threshold": 0.02}),
        ("token_mask", BOUNDS | REUSED | {"loss_type": "cispo", "beta": 0.3}),
        ("token_truncate", {"vllm_importance_sampling_cap": 1.2}),
        ("token_truncate", BOUNDS | REUSED | {"loss_type": "vespo"}),
        ("token_mask", BOUNDS | REUSED | {"loss_type": "vespo"}),
    ],
    ids=str,
)
def test_a_mode_of_the_correction(mode, options, folder, monkeypatch):
    options = options | {"vllm_importance_sampling_mode": mode, "max_steps": 2}
    # Neither side is given a server.
    monkeypatch.setattr("burnish.configs.importance_sampling._corrects_servers", lambda *_: True)
    update, logs = train(build(burnish, "GRPO", folder, options, rollout_func=rollouts))
    assert 0 < logs[0]["sampling/frac_modified_importance_sampling_ratio"] < 1

    theirs = build(trl, "GRPO", folder, options, rollout_func=rollouts)
    theirs.use_vllm, theirs.vllm_generation, theirs._last_loaded_step = True, mock.Mock(), -1
    assert_same(SimpleNamespace(update=update, logs=logs), *train(theirs), ["num_tokens"])  # TRL omits a tool's
