"""The guide to serving, with real servers on free ports and the real SDK."""

import os
import re
import shlex
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from docs.manual import steps
from launched import running

SERVE, EXPORT, CLIENT, LIST, RESUME, SERVE_SHARDED = steps("docs/guides/serving.md")


@contextmanager
def serving(step, reader):
    """Start the step's server on a free port, and point the SDK at it as the guide does."""
    command = step.text.replace("--port 8000", "--port 0").replace("--num_processes 4", "--num_processes 2")
    with running(shlex.split(command), Path.cwd(), TINKER_API_KEY=None) as job:
        job.until(lambda: re.search(r"Serving on \S+\n", job.output()))
        url = re.search(r"Serving on (\S+)", job.output())[1]
        reader.take(replace(EXPORT, text=EXPORT.text.replace("http://127.0.0.1:8000", url)))
        assert os.environ["TINKER_BASE_URL"] == url
        os.environ["no_proxy"] = "127.0.0.1"
        yield
        job.process.terminate()
        job.finish(60)


def test_a_client_trains_and_resumes_after_a_restart(reader, capfd):
    with serving(SERVE, reader):
        reader.take(CLIENT)
        capfd.readouterr()
        reader.shell(f"COLUMNS=200 {LIST.text}")
        assert "final" in capfd.readouterr().out
    with serving(SERVE, reader):
        reader.take(RESUME)


def test_the_same_client_trains_on_sharded_ranks(reader):
    with serving(SERVE_SHARDED, reader):
        reader.take(replace(CLIENT, text=CLIENT.text.replace("HuggingFaceTB/SmolLM2-135M", "Qwen/Qwen3-8B")))
    assert reader.namespace["reply"].sequences[0].tokens
