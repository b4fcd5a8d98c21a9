"""Runs and single steps on a real server, and how far its logprobs are from a learner's."""

import numpy as np
import torch
from algorithms.test_every_method import ASKED
from training.test_staleness import at_step_end, watched

from burnish import GRPOConfig, GRPOTrainer, Head, Learner, SamplingParams, Sequence
from burnish.objectives import CrossEntropy

PROMPT, SHORT = list(range(5, 15)), SamplingParams(max_tokens=12)


def scattered(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def grpo(server, model, folder, *, peft_config=None, **options):
    """A trained trainer, which has kept its weights after each step under the step's number."""
    own = {"max_steps": 4, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "max_completion_length": 16}
    own |= {"per_device_train_batch_size": 8, "num_generations": 4, "use_cpu": True, "bf16": False}
    own |= {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}
    own |= {"save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    args = GRPOConfig(str(folder), **own | options)
    trainer = watched(GRPOTrainer(model, scattered, args, train_dataset=ASKED, peft_config=peft_config))
    trainer.learner.snapshot("0")
    trainer.add_callback(at_step_end(lambda step, _: trainer.learner.snapshot(str(step))))
    trainer.train()
    assert not list(folder.glob("burnish-*")), "the weight updates were left behind"
    return trainer


def gaps(trainer, sequences, version):
    scores = torch.cat([each.logprobs for each in trainer.learner.forward(sequences, weights=str(version))])
    return np.abs(scores.numpy() - np.concatenate([each.columns["sampler_logprobs"] for each in sequences]))


def assert_on_policy(trainer, tolerance, what):
    own = [gaps(trainer, sequences, step) for step, sequences in enumerate(trainer.steps)]
    old = [gaps(trainer, sequences, step) for step, sequences in enumerate(trainer.steps[1:])]
    largest, mean = max(each.max() for each in own), max(each.mean() for each in own)
    stale = min(each.mean() for each in old)
    print(f"\nGAP {what}: at most {largest:.2g}, mean {mean:.2g}; from the weights before, mean {stale:.2g}")
    assert len(own) == trainer.args.max_steps and largest < tolerance
    assert stale > 2 * mean and min(each.max() for each in old) > tolerance, "stale weights would have passed"


def learner_of(model, **options):
    return Learner(model, device="cpu", bf16=False, **options)


def step(learner):
    learner.forward_backward([Sequence.from_completion(PROMPT, [1, 2, 3]).with_columns(weights=1)], CrossEntropy())
    learner.optim_step(learning_rate=2e-3)


def misses(learner, completion, prompt=PROMPT, temperature=1.0, **options):
    sequence = Sequence.from_completion(prompt, completion.tokens)
    [scores] = learner.forward([sequence], Head(temperature=temperature), **options)
    return np.abs(scores.logprobs.numpy() - completion.logprobs)


def one(sampler, prompt=PROMPT, params=SHORT):
    return sampler.generate([prompt], params)[0][0]
