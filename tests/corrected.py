"""The plain twin of a corrected step: REINFORCE on full logits, with each token's weight written out by hand."""

from types import SimpleNamespace

import torch
from plain import distance, take_gradient
from transformers import AutoModelForCausalLM


def last_step(trainer):
    """Train, and keep the last step's sequences, its gradient, its logs and the weights that it started from."""
    step, forward_backward = SimpleNamespace(), trainer.learner.forward_backward
    step.model = AutoModelForCausalLM.from_pretrained(trainer.model.name_or_path)

    def learn(units, loss):
        result = forward_backward(units, loss)
        step.sequences = [sequence for unit in units for sequence in unit]
        step.gradient = torch.cat([parameter.grad.flatten() for parameter in trainer.model.parameters()])
        step.model.load_state_dict(trainer.model.state_dict())
        return result

    trainer.learner.forward_backward = learn
    trainer.train()
    step.logs, step.temperature = trainer.state.log_history[-2], trainer.args.temperature
    return step


def logprobs_of(model, sequence, temperature):
    """Among the tokens that a server drew from, if it named them."""
    logits = model(torch.tensor(sequence.tokens)[None]).logits[0, sequence.at] / temperature
    if sequence.candidates is not None:
        allowed = torch.zeros_like(logits, dtype=torch.bool).scatter(-1, torch.tensor(sequence.candidates), True)
        logits = logits.where(allowed, -torch.inf)
    return logits.log_softmax(-1)[range(len(logits)), sequence.targets]


def twin(step, pull):
    """The gradient of -sum(pull * logprobs). `pull` reads a sequence's columns, `now`, and `ratio` to the sampler."""
    for sequence in step.sequences:
        logprobs = logprobs_of(step.model, sequence, step.temperature)
        s = SimpleNamespace(**{name: torch.tensor(column) for name, column in sequence.columns.items()})
        s.sequence, s.now = sequence, logprobs.detach()
        s.ratio = (s.now - s.sampler_logprobs).exp()
        (-(pull(s) * logprobs).sum()).backward()
    return take_gradient(step.model)


def assert_weighed(step, weight):
    """The step's gradient is REINFORCE's under this `weight`, and that differs from REINFORCE's own."""
    assert distance(step.gradient, twin(step, lambda s: s.weights * s.advantages * weight(s))) < 1e-4
    assert distance(step.gradient, twin(step, lambda s: s.weights * s.advantages)) > 1e-2


def unclipped(ratio, advantages, epsilon):
    """The weight that PPO's clip leaves."""
    return ratio * torch.where(advantages > 0, ratio <= 1 + epsilon, ratio >= 1 - epsilon)


def between(ratio, low, high):
    return (low <= ratio) & (ratio <= high)
