"""Lets megatron-core 0.19.2 run on a CPU, by answering the few calls in which it names CUDA.

`python shimmed.py WORDS` is `burnish WORDS` with these shims, also in the ranks that `--num_processes` starts.
"""

import functools
import os
import sys

import torch


def install():
    if torch.cuda.is_available():
        return
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    zeros = torch.zeros

    @functools.wraps(zeros)
    def zeros_on_cpu(*args, device=None, **options):
        return zeros(*args, device="cpu" if device == "cuda" else device, **options)

    torch.zeros = zeros_on_cpu
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda device=None: None


if __name__ == "__main__":
    install()

    from burnish.cli import main
    from burnish.launch.job import Job

    Job.command = lambda job: [sys.executable, "-P", __file__, *job.words]
    sys.exit(main())
