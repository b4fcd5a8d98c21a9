"""Stage 5: what needs more than burnish's own dependencies and one card. A case that lacks it is skipped."""

import re
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import torch
import transformers
from random_models import save_random

from burnish import Sampler, SamplingParams
from burnish.model.hardware import choose_device, choose_dtype
from burnish.objectives import CrossEntropy
from gpu_cases import two_ranks, vllm_server
from gpu_cases.case import Case, Skipped
from gpu_cases.fast_paths import fast_learner, measure_fast_paths
from gpu_cases.reference import (
    BF16_GAP,
    branching,
    gap,
    learner_logprobs,
    lora,
    plain_logprobs,
    random_prompts,
    sequences_of,
)
from gpu_cases.runner import ROOT


def require(*packages):
    if missing := [package for package in packages if not find_spec(package)]:
        raise Skipped(f"It needs {' and '.join(missing)}.")


def qlora(check):
    """An adapter on a 4-bit base learns, and the learner, the sampler and the model's own forward pass agree."""
    require("bitsandbytes")
    dtype = choose_dtype(choose_device(None), None)
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    folder = save_random(check.folder / "model", small=check.small)
    learner = fast_learner(folder, peft_config=lora(), model_init_kwargs={"quantization_config": bits})
    sequences, losses = [each.with_columns(weights=1) for each in branching(learner.model)], []
    for _ in range(4):
        losses.append(learner.forward_backward(sequences, CrossEntropy()).metrics["loss"])
        learner.optim_step(learning_rate=1e-3, max_grad_norm=1.0)
    check.measure("fall_in_loss", losses[0] - losses[-1], at_least=1)
    sampler, prompts = Sampler(learner.policy), random_prompts(learner.model, (333, 150, 7))
    sequences, sampled = sequences_of(prompts, sampler.generate(prompts, SamplingParams(60), n=3))
    learned = learner_logprobs(learner, sequences)
    check.measure("sampler_to_learner_gap", gap(sampled, learned), at_most=BF16_GAP)
    # In eval mode, bitsandbytes may repack its layers for another kernel.
    check.measure("logprob_error", gap(learned, plain_logprobs(learner.model.train(), sequences)), at_most=BF16_GAP)
    measure_fast_paths(check, learner, sampler)


def suite(check, file):
    """The tests of one file that are marked `device`. Those of test_media.py run vision-language models."""
    require("pytest", "hypothesis")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    command = [sys.executable, "-m", "pytest", file, "--device", device, "-m", "device", "-q", "--tb=short"]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    summary = done.stdout.strip().rpartition("\n")[2]
    if done.returncode:
        raise RuntimeError(f"{summary}\n{done.stdout[-20000:]}")
    check.measure("tests", summary)


CASES = {"vllm": Case(vllm_server.rollouts, seconds=450), "qlora": Case(qlora), "two-ranks": Case(two_ranks.compare)}
for file in sorted((ROOT / "tests").rglob("test_*.py")):
    if re.search(r"^(@|pytestmark = .*)pytest\.mark\.device\b", file.read_text(), re.MULTILINE):
        CASES[f"{file.parent.name}/{file.stem}"] = Case(partial(suite, file=file), seconds=450)
