"""Stage 2's rollouts on a `vllm serve` that shares the card, and listens on loopback alone."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import torch
from random_models import save_random

from burnish import Learner, SamplingParams, VLLMSampler
from gpu_cases.case import Skipped
from gpu_cases.reference import BF16_GAP, gap, learner_logprobs, sequences_of
from gpu_cases.sampling import completions_wanted, timed_together

FLAGS = "--max-model-len 4608 --max-num-seqs 256 --enable-scale-out --logprobs-mode processed_logprobs"
SETTINGS = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or it finds its address by a route to a public host
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "PYTHONPATH": "",  # vLLM may have an environment of its own
}


@contextmanager
def serving(model, log):
    """The address of a running server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = "--gpu-memory-utilization 0.6" if torch.cuda.is_available() else "--enforce-eager --dtype float32"
    command = ["vllm", "serve", model, "--host", "127.0.0.1", "--port", str(port), *f"{FLAGS} {flags}".split()]
    with log.open("wb") as output:
        server = subprocess.Popen(command, env=os.environ | SETTINGS, stdout=output, stderr=output)
    try:
        while not _listens(port):
            if server.poll() is not None:
                raise RuntimeError(f"vLLM did not start.\n{log.read_text(errors='replace')[-8000:]}")
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()


def _listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


def rollouts(check):
    if not shutil.which("vllm"):
        raise Skipped("It needs the command vllm on the path.")
    model = save_random(check.folder / "model", small=check.small)
    with serving(model, check.folder / "vllm.log") as url:
        learner = Learner(model, compile=False, dropout=False)
        with VLLMSampler(learner, url, weights_dir=check.folder / "weights") as sampler:
            for seed, (limit, timed) in enumerate([(1024, False), (1024, True), (4096, True)]):
                wanted = completions_wanted(learner.model, limit, check.small, seed)
                completions, seconds = timed_together(sampler, [(each, SamplingParams(n)) for each, n in wanted])
                if timed:
                    check.measure(f"tokens_per_s_at_{limit}", sum(len(each.tokens) for each in completions) / seconds)
    sequences, sampled = sequences_of([prompt for prompt, _ in wanted[:16]], [[each] for each in completions[:16]])
    check.measure("server_to_learner_gap", gap(sampled, learner_logprobs(learner, sequences)), at_most=BF16_GAP)
