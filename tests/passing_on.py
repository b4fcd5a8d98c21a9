"""A learner with every kind of state, and the check that one layout takes up what another saved."""

import numpy as np
import torch
from peft import LoraConfig
from ranks import on_ranks
from tiny import tiny_model

from burnish import Learner, Sequence
from burnish.model.parallel.shards import whole
from burnish.objectives import CrossEntropy


def odd_model(architecture="qwen3", seed=0):
    """No dimension that is sharded divides by four, and the vocabulary not by two."""
    shape = {"vocab_size": 37, "hidden_size": 10, "intermediate_size": 6, "num_hidden_layers": 1, "head_dim": 2}
    if architecture.endswith("moe"):
        shape["hidden_size"] = 12  # the experts' kernel wants rows of 16 bytes
    return tiny_model(architecture, seed=seed, tie_word_embeddings=True, **shape)


def build(model, lora, parallel):
    """An adapter of rank 1 leaves some ranks with empty shards."""
    adapter = LoraConfig(r=1, target_modules="all-linear", init_lora_weights=False) if lora else None
    torch.manual_seed(0)
    learner = Learner(str(model), peft_config=adapter, bf16=False, parallel=parallel)
    learner.snapshot("reference")
    if not lora:
        learner.attach("teacher", odd_model(learner.model.config.model_type, seed=3))
    return learner


def step(learner):
    rng = np.random.default_rng(learner.policy.version)
    rows = [Sequence.from_completion([1, 2], rng.integers(37, size=n)).with_columns(weights=0.1) for n in (3, 9, 4)]
    learner.forward_backward(rows, CrossEntropy())
    learner.optim_step(learning_rate=1e-2)
    for name in ("reference", *learner.attached):
        learner.snapshot(name, mix=0.3)


def state(learner):
    """The weights, the moments, the snapshot and the moved teacher, whole."""
    names = ["policy", "reference", *learner.attached]
    found = {f"{name}/{key}": tensor.clone() for name in names for key, tensor in learner.policy_of(name).export()}
    for key, parameter in learner.model.named_parameters():
        moments = learner.optimizer.state.get(parameter, {})
        found |= {f"{name}/{key}": whole(tensor, torch.device("cpu")).clone() for name, tensor in moments.items()}
    return found


def under(layout, work):
    """`layout` is a number of ranks and their `Parallel`."""
    size, parallel = layout
    return on_ranks(size, lambda: work(parallel))[-1] if parallel else work(None)


def check_passing_on(folder, layouts, lora, architecture="qwen3"):
    """Each layout loads exactly what the one before it saved, takes a step, and saves over it."""

    def work(parallel):
        learner = build(folder / "model", lora, parallel)
        if (folder / "saved").exists():
            learner.load(folder / "saved")
        loaded = state(learner)
        step(learner)
        learner.save(folder / "saved", optimizer=True)
        return loaded, state(learner)

    odd_model(architecture).save_pretrained(folder / "model")
    unbroken, saved = build(folder / "model", lora, None), None
    for layout in layouts:
        loaded, after = under(layout, work)
        if saved:
            torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
        step(unbroken)
        torch.testing.assert_close(saved := after, state(unbroken), rtol=1e-3, atol=1e-4)
        as_model = Learner(str(folder / "saved"), bf16=False).policy.export()
        expected = {key.removeprefix("policy/"): value for key, value in saved.items() if key.startswith("policy/")}
        torch.testing.assert_close(dict(as_model), expected, rtol=0, atol=0)


def exported(trainer):
    """All trained weights in one vector."""
    parts = (
        tensor for learner in trainer._models.trained.values() for _, tensor in learner.policy.export(frozen=False)
    )
    return torch.cat([tensor.flatten() for tensor in parts])
