"""Collators and losses of one's own on a GPU, where batches come from the host and the model computes in bf16."""

import pytest
from collators import ACCUMULATED, ANSWERED, focal, from_logits, mask_prompts, with_loss
from paired import build

import burnish

ON_GPU = ACCUMULATED | {"use_cpu": False, "bf16": None, "max_steps": 1, "activation_checkpointing": True}


def with_states(model, inputs, count, inherited):
    states = model(**inputs, output_hidden_states=True).hidden_states[-1]
    return inherited(model, inputs, num_items_in_batch=count) + model.lm_head(states).mean()


@pytest.mark.parametrize(
    ("library", "options", "given"),
    [
        (burnish, {"label_smoothing_factor": 0.1}, {"data_collator": mask_prompts}),
        (burnish, {"neftune_noise_alpha": 5.0}, {}),
        (burnish, {}, {"compute_loss_func": focal}),
        (with_loss(burnish, from_logits), {}, {}),
        (with_loss(burnish, with_states), {}, {}),
    ],
)
def test_a_step_runs(library, options, given, tmp_path):
    trainer = build(library, "SFT", ANSWERED, ON_GPU | options, tmp_path, **given)
    trainer.train()
    assert (trainer.learner.policy.device.type, trainer.state.global_step) == ("cuda", 1)
