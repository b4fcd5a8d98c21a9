"""GRPO with a judge whose latency has a long tail, with and without sampling ahead.

Each completion's reward takes a log-normal time, and a batch waits for its slowest. Every run gets the same delays.

python benchmarks/staleness.py [--median 1] [--sigma 1] [--steps 24] [--staleness 0 2]
"""

import argparse
import asyncio
import tempfile
import time

import numpy as np
from workloads import TOKENIZER as MODEL

from burnish import GRPOConfig, GRPOTrainer

COMPLETIONS, TOKENS = 16, 16


def seconds_for(max_staleness, delays):
    async def judge(completion_ids, trainer_state, **_):
        await asyncio.gather(*map(asyncio.sleep, delays[trainer_state.global_step]))
        return [float(sum(ids) % 2) for ids in completion_ids]

    rows = [{"prompt": [{"role": "user", "content": f"Say something about the number {n}."}]} for n in range(100)]
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": COMPLETIONS, "max_completion_length": TOKENS, "max_steps": len(delays)}
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        trainer = GRPOTrainer(MODEL, judge, GRPOConfig(folder, max_staleness=max_staleness, **sizes, **quiet), rows)
        start = time.perf_counter()
        waiting = trainer.train().metrics["time/rewards"]
        return time.perf_counter() - start, waiting


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--median", type=float, default=1.0, help="of a reward's seconds")
    parser.add_argument("--sigma", type=float, default=1.0, help="of their logarithm")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 2])
    args = parser.parse_args()
    delays = args.median * np.random.default_rng(0).lognormal(0, args.sigma, (args.steps, COMPLETIONS))
    print(f"A batch's slowest reward takes {delays.max(1).mean():.1f} s on average, and at most {delays.max():.1f} s.")
    runs = {staleness: seconds_for(staleness, delays) for staleness in args.staleness}
    for staleness, (seconds, waiting) in runs.items():
        speed = runs[args.staleness[0]][0] / seconds
        print(f"max_staleness={staleness}: {seconds:.0f} s, {waiting:.0%} of it waiting for rewards, {speed:.2f}x")


if __name__ == "__main__":
    main()
