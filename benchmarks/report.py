"""Time the report on a long run: writing the page, and opening it in headless Chromium.

python benchmarks/report.py [--steps 10000] [--runs 1] [--keep FILE]

The record is synthetic, with GRPO's number of metrics and about as many bytes of samples as a record may hold.
"""

import argparse
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from pages import chromium, episode, group, open_page, write_record

METRICS = ["reward", "loss", "entropy", "kl", "grad_norm", "completions/mean_length", "frac_reward_zero_std"]
METRICS += [f"family_{index % 5}/metric_{index}" for index in range(33)]


def long_run(folder, num_steps, seed):
    rng = random.Random(seed)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(5000)]

    def text(length):
        return " ".join(rng.choices(words, k=length))

    def sample(step):
        prompt = text(200)
        return group(step, [episode(prompt, text(1300), rng.random(), rng.gauss(0, 1)) for _ in range(8)])

    metrics = [{name: step / num_steps + rng.gauss(1, 0.2) for name in METRICS} for step in range(num_steps)]
    sampled = range(1, num_steps + 1, max(1, num_steps // 100))
    evals = [{"step": step, "metrics": {"eval_reward": 1 + step / num_steps}} for step in sampled]
    return write_record(folder, metrics, evals=evals, samples=[sample(step) for step in sampled for _ in range(2)])


def seconds_to_open(browser, path):
    """In a fresh context, from navigation until every section is filled and a frame has been drawn."""
    with open_page(browser, path) as page:
        return page.evaluate("new Promise(done => requestAnimationFrame(() => done(performance.now())))") / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--keep", help="where to leave a copy of the page")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        runs = [long_run(Path(folder, f"run-{seed}"), given.steps, seed) for seed in range(given.runs)]
        path = Path(folder, "report.html")
        size = sum(file.stat().st_size for run in runs for file in run.rglob("*.jsonl"))
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "burnish", "report", *runs, "--output", path], check=True)
        print(f"{size / 1e6:.0f} MB of records took {time.perf_counter() - start:.1f} s to become a page.")
        with chromium() as browser:
            times = [seconds_to_open(browser, path) for _ in range(5)]
            print(f"Chromium {browser.version} opened it in", ", ".join(f"{seconds:.2f}" for seconds in times), "s.")
        print(f"Median {statistics.median(times):.2f} s, on {os.cpu_count()} cores at load {os.getloadavg()[0]:.1f}.")
        if given.keep:
            shutil.copy(path, given.keep)


if __name__ == "__main__":
    main()
