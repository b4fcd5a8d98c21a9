"""A model that is sharded over two GPUs, through NCCL, against the same model on one. On a CPU they use gloo."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

from burnish import Learner, Parallel, Sampler, SamplingParams
from burnish.objectives import CrossEntropy
from gpu_cases.case import Skipped
from gpu_cases.correctness import model_for
from gpu_cases.reference import FP32_LIMIT, branching, gap, learner_logprobs, random_prompts, sequences_of


def take_step(folder, parallel=None):
    """The gradient's norm, the logprobs after a step of SGD, and how far the sampler then is from the learner."""
    learner = Learner(folder, bf16=False, compile=False, dropout=False, parallel=parallel)
    learner.optimizer = torch.optim.SGD([p for group in learner.optimizer.param_groups for p in group["params"]])
    sequences, prompts = branching(learner.model), random_prompts(learner.model, (40, 7))
    learner.forward_backward(sequences, CrossEntropy())
    norm = learner.optim_step(learning_rate=1.0, max_grad_norm=1.0)["grad_norm"]
    drawn, sampled = sequences_of(prompts, Sampler(learner.policy).generate(prompts, SamplingParams(20), n=2))
    return torch.tensor(norm), learner_logprobs(learner, sequences), gap(sampled, learner_logprobs(learner, drawn))


def compare(check):
    if torch.cuda.device_count() == 1:
        raise Skipped("It needs two GPUs.")
    model_for(check, "qwen3").save_pretrained(check.folder / "model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }
    job |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    # Without torchrun, whose workers leave this process group and would outlive a case that is stopped.
    command, log = [sys.executable, "-m", __name__, check.folder], check.folder / "ranks.log"
    with log.open("ab") as output:
        ranks = [subprocess.Popen(command, env=job | {"RANK": n, "LOCAL_RANK": n}, stderr=output) for n in "01"]
    if any(rank.wait() for rank in ranks):
        raise RuntimeError(f"A rank failed.\n{log.read_text(errors='replace')[-8000:]}")
    norm, logprobs, sampler_gap = torch.load(check.folder / "rank-0.pt")
    expected_norm, expected, _ = take_step(check.folder / "model")
    check.measure("gradient_norm_error", abs(float(norm / expected_norm) - 1), at_most=FP32_LIMIT)
    check.measure("logprob_error_after_step", gap(logprobs, expected), at_most=FP32_LIMIT)
    check.measure("sampler_to_learner_gap", sampler_gap, at_most=FP32_LIMIT)
    check.measure("warnings_on_ranks", log.read_text(errors="replace").count("burnish: warning"), at_most=0)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.save(take_step(folder / "model", Parallel(shard=True)), folder / f"rank-{os.environ['RANK']}.pt")
