"""Time the preparation of short conversations from a JSONL file, in burnish and in TRL. Prints a table.

python benchmarks/prepare.py [100000 1000000]

Each run builds an SFTTrainer for a tiny model, in a process of its own and with an empty cache. The time runs from the
file to the finished trainer, without the imports. Memory is the peak of the whole process tree, imports included:
once with shared pages divided among their sharers (PSS, on Linux), and once with them counted in every process (RSS).
"""

import argparse
import importlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADER = """\
| Rows | Library | Seconds | CPU seconds | Peak PSS | Peak RSS |
| --- | --- | --- | --- | --- | --- |"""


def write_rows(path, num_rows):
    """One question and one answer, which differ from row to row."""
    words = __doc__.lower().split()
    choose = random.Random(0).choices
    with path.open("w") as file:
        for number in range(num_rows):
            question, answer = f"Question {number}: {' '.join(choose(words, k=10))}?", " ".join(choose(words, k=15))
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            file.write(json.dumps({"messages": messages}) + "\n")


def prepare(library, file, num_proc):
    """The measured process. Prints a line of JSON."""
    import datasets
    import transformers

    module = importlib.import_module(library)
    trainer_class, config_class = module.SFTTrainer, module.SFTConfig
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **shape))
    config = config_class("out", use_cpu=True, bf16=False, report_to="none", dataset_num_proc=num_proc)

    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    rows = file if library == "burnish" else datasets.load_dataset("json", data_files=file, split="train")
    trainer_class(model=model, args=config, train_dataset=rows, processing_class=tokenizer)
    print(json.dumps([time.perf_counter() - start, sum(os.times()[:4]) - cpu_start]))


def tree_memory(process):
    pss = rss = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                memory = member.memory_full_info()
                pss, rss = pss + getattr(memory, "pss", memory.rss), rss + memory.rss
    return pss, rss


def measure(library, file, num_proc):
    """Seconds, CPU seconds, and the two peaks in GiB."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        caches = {"BURNISH_CACHE": folder, "HF_DATASETS_CACHE": folder}
        # The second keeps `datasets` from reporting each load to a download counter.
        private = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        command = [sys.executable, Path(__file__).resolve(), "--run", json.dumps([library, str(file), num_proc])]
        child = subprocess.Popen(command, cwd=folder, env=os.environ | caches | private, stdout=output, stderr=output)
        process, peaks = psutil.Process(child.pid), (0, 0)
        while child.poll() is None:
            peaks = tuple(map(max, peaks, tree_memory(process)))
            time.sleep(0.25)
        output.seek(0)
        text = output.read()
    if child.returncode:
        sys.exit(f"{library} failed:\n{text[-2000:]}")
    times = json.loads(next(line for line in reversed(text.splitlines()) if line.startswith("[")))
    return *times, *(peak / 2**30 for peak in peaks)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--library", choices=["burnish", "trl"], help="measure only this one")
    parser.add_argument("--run", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        prepare(*args.run)
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    runs = [run for run in [("burnish", None), ("trl", None), ("trl", cores)] if args.library in (None, run[0])]
    print(HEADER, flush=True)
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as folder:
            write_rows(file := Path(folder, "rows.jsonl"), size)
            for library, num_proc in runs:
                seconds, cpu, pss, rss = measure(library, file, num_proc)
                name = f"{library}, dataset_num_proc={num_proc}" if num_proc else library
                print(f"| {size:,} | {name} | {seconds:.1f} | {cpu:.1f} | {pss:.2f} GiB | {rss:.2f} GiB |", flush=True)


if __name__ == "__main__":
    main()
