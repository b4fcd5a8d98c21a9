"""Collators and losses of one's own on a GPU, where batches come from the host and the model computes in bf16."""

import pytest
from collators import ACCUMULATED, ANSWERED, focal, from_logits, mask_prompts, with_loss
from paired import build

import burnish
from burnish.learner.model_proxy import ModelProxy
from burnish.model import padded

ON_GPU = ACCUMULATED | {"use_cpu": False, "bf16": None, "max_steps": 1, "activation_checkpointing": True}


@pytest.fixture(autouse=True)
def readable_batches(monkeypatch):
    """The card keeps no numbers, so a batch that is read back from it is taken from where it came."""
    origins, on_device, as_array = {}, ModelProxy.on_device, padded._array

    def remember(model, inputs, sequences):
        moved = on_device(model, inputs, sequences)
        origins.update({moved[name]: inputs[name] for name in inputs})
        return moved

    monkeypatch.setattr(ModelProxy, "on_device", remember)
    monkeypatch.setattr(padded, "_array", lambda tensor: as_array(origins.get(tensor, tensor)))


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
