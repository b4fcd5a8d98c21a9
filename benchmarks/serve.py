"""What a training step costs through `burnish serve` and the Tinker SDK, against the same step in this process.

The two take turns on the same datums, so that a drift of the machine falls on both, and their losses must agree.

python benchmarks/serve.py [--model M] [--steps 8] [--datums 8] [--tokens 128] [--rank 32]
"""

import argparse
import math
import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from statistics import median

import numpy as np
import tinker
import torch
from tinker import types

from burnish import Sequence
from burnish.learner.adapters import Adam
from burnish.model.lora import Lora
from burnish.server.hosted_model import HostedModel

ADAM = {"learning_rate": 1e-4, "beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "weight_decay": 0.0, "grad_clip_norm": 1.0}
BF16 = torch.cuda.is_available()


@contextmanager
def service(model):
    os.environ.update(TINKER_API_KEY=f"tml-{secrets.token_hex(16)}", TINKER_TELEMETRY="0")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--model_name_or_path", model, "--port", "0", "--output_dir", folder, "--bf16", str(BF16)]
        with subprocess.Popen([sys.executable, "-m", "burnish", "serve", *flags], stdout=subprocess.PIPE) as server:
            try:
                line = server.stdout.readline().decode()
                if not line.startswith("Serving on "):
                    sys.exit("The server did not start.")
                os.environ["TINKER_BASE_URL"] = line.split()[-1]
                client = tinker.ServiceClient()
                yield client
                client.close("success").result()
            finally:
                server.terminate()


def batch(random, args, vocab_size):
    """Pairs of tokens and weights, of uneven length. The first third of each is a prompt, with weight 0."""
    lengths = random.integers(args.tokens // 2, args.tokens * 3 // 2, args.datums)
    return [(random.integers(vocab_size, size=n + 1), (np.arange(n) >= n // 3).astype(np.float32)) for n in lengths]


def in_process(hosted, rows):
    sequences = [Sequence(tokens[:-1], np.arange(len(w)), tokens[1:], columns={"weights": w}) for tokens, w in rows]
    _, metrics = hosted.run("timed", sequences, "cross_entropy", {}, learn=True)
    hosted.step("timed", Adam(**ADAM))
    return metrics["loss:sum"]


def through_server(trainer, rows):
    data = [
        types.Datum(
            model_input=types.ModelInput.from_ints(tokens[:-1].tolist()),
            loss_fn_inputs={"target_tokens": tokens[1:], "weights": weights},
        )
        for tokens, weights in rows
    ]
    scored, stepped = trainer.forward_backward(data, "cross_entropy"), trainer.optim_step(types.AdamParams(**ADAM))
    stepped.result()
    return scored.result().metrics["loss:sum"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=8, help="timed steps, after one to warm up")
    parser.add_argument("--datums", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128, help="a datum's mean length")
    parser.add_argument("--rank", type=int, default=32)
    args = parser.parse_args()

    with service(args.model) as client:
        trainer = client.create_lora_training_client(args.model, rank=args.rank, seed=0).result()
        hosted, random = HostedModel(args.model, {"bf16": BF16}), np.random.default_rng(0)
        hosted.create("timed", Lora(rank=args.rank, seed=0, train_attn=True, train_mlp=True, train_unembed=True))
        ways, seconds = [(in_process, hosted), (through_server, trainer)], {in_process: [], through_server: []}
        for step in range(args.steps + 1):
            rows, losses = batch(random, args, hosted.vocab_size), []
            for way, model in ways[:: (-1) ** step]:
                start = time.perf_counter()
                losses.append(way(model, rows))
                seconds[way].append(time.perf_counter() - start)
            if not math.isclose(*losses, rel_tol=1e-2 if BF16 else 1e-4):
                sys.exit(f"The losses of step {step} differ: {losses}.")
    near, far = np.array(seconds[in_process][1:]), np.array(seconds[through_server][1:])
    extra = far / near - 1
    print(f"{args.model}, rank {args.rank}, {args.datums} datums of about {args.tokens} tokens, {args.steps} steps")
    print(f"in process: {median(near):.3f} s a step; through the server: {median(far):.3f} s")
    print(f"the server adds {median(extra):+.1%} (median; steps range from {extra.min():+.1%} to {extra.max():+.1%})")


if __name__ == "__main__":
    main()
