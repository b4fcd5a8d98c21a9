"""A method that burnish does not ship, written on Chat, Learner and Sampler.

It is geometric-mean policy optimization (arXiv:2507.20673): GRPO, with each answer's token ratios clipped and then
averaged in log space, so that one outlier cannot dominate. The reward here is for short answers.

python examples/new_method.py [MODEL] [--steps 8] [--output_dir brief]
"""

import argparse
from dataclasses import dataclass

import numpy as np
import torch

from burnish import Chat, Head, Learner, Mean, Sampler, SamplingParams, Sequence

QUESTIONS = ["What is the capital of France?", "Name a colour.", "How many legs has a spider?", "What is 2+2?"]
GROUP, PASSES = 8, 2


@dataclass(frozen=True)
class GeometricMeanLoss:
    """A loss is a sum over sequences. Whatever averages it goes into a column, so any split gives one gradient."""

    clip: float = 0.4
    head = Head(entropy=True)

    def __call__(self, scores, batch):
        sign, log_ratio = batch["advantages"].sign(), scores.logprobs - batch["old_logprobs"]
        pessimistic = sign * torch.minimum(sign * log_ratio, sign * log_ratio.clamp(-self.clip, self.clip))
        ratio = (batch.sum(pessimistic) / batch.lengths).exp()
        losses = -batch.per_sequence("advantages") * ratio
        return (batch.per_sequence("weights") * losses).sum(), {"entropy": Mean(scores.entropy)}


def judged(prompt, group):
    """The group as sequences that hold the very ids that were sampled, each with its advantage."""
    rewards = np.array([-len(completion.tokens) for completion in group])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    return [
        Sequence.from_completion(prompt, completion.tokens).with_columns(
            advantages=advantage, old_logprobs=completion.logprobs, weights=1 / (GROUP * len(QUESTIONS))
        )
        for completion, advantage in zip(group, advantages, strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--learning_rate", type=float, default=1e-5)
    parser.add_argument("--output_dir", default="brief")
    args = parser.parse_args()

    chat, learner = Chat.load(args.model), Learner(args.model, dropout=False)
    sampler, params = Sampler(learner.policy), SamplingParams(max_tokens=24, stop_tokens=chat.stop_tokens)
    prompts = [chat.prompt([{"role": "user", "content": question}]).tokens for question in QUESTIONS]
    for step in range(args.steps):
        groups = sampler.generate(prompts, params, n=GROUP)
        sequences = [s for prompt, group in zip(prompts, groups, strict=True) for s in judged(prompt, group)]
        for _ in range(PASSES):
            metrics = learner.forward_backward(sequences, GeometricMeanLoss()).metrics
            learner.optim_step(learning_rate=args.learning_rate, max_grad_norm=1.0)
        length = np.mean([len(sequence.targets) for sequence in sequences])
        print(f"step {step}: {length:.1f} tokens an answer, entropy {metrics['entropy']:.2f}")
    learner.save(args.output_dir)
    chat.save(args.output_dir)


if __name__ == "__main__":
    main()
