"""A real `vllm serve` on the CPU, from the environment that `make test-vllm` builds. It listens on loopback alone."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
from tiny import save_lettered

VLLM = Path(sys.prefix, "vllm", "bin", "vllm")
FLAGS = "--max-model-len 512 --enforce-eager --enable-scale-out --logprobs-mode processed_logprobs --max-num-seqs 32"
SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or it finds its address by a route to a public host
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CACHE_ROOT": str(VLLM.parents[1] / "cache"),
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
}
_START_SECONDS = 600
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def save_servable(folder, architecture="llama", **options):
    """The CPU kernels take no head that is narrower than 32."""
    shape = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.06}
    return save_lettered(folder, architecture, **shape | options)


class Real:
    """Use it in a `with`."""

    def __init__(self, model, flags="--dtype float32", **settings):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self._settings = f"http://127.0.0.1:{port}", SETTINGS | settings
        self._command = [VLLM, "serve", model, "--host", "127.0.0.1", "--port", str(port), *f"{FLAGS} {flags}".split()]

    def __enter__(self):
        self._home = tempfile.TemporaryDirectory()
        self.log = Path(self._home.name, "log")
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        print(self.log.read_text(errors="replace")[-8000:])  # pytest shows it beside a failure
        self._home.cleanup()

    def start(self):
        places = dict.fromkeys(("VLLM_CONFIG_ROOT", "TMPDIR"), self._home.name)
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command, env=os.environ | places | self._settings, stdout=log, stderr=log, start_new_session=True
            )
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                return self.call("/v1/models")
            time.sleep(0.5)
        raise AssertionError("vLLM did not start")

    def kill(self):
        """With its workers, which are in its process group."""
        if self._process.returncode is None or self._process.returncode >= 0:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def call(self, route, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        with _DIRECT.open(request, timeout=120) as reply:
            return json.load(reply) if reply.headers.get_content_type() == "application/json" else reply.read().decode()

    def metric(self, name):
        lines = self.call("/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))

    def adapters(self):
        return [card["id"] for card in self.call("/v1/models")["data"] if card["parent"]]

    def logprobs(self, tokens):
        """Of each token after the first, by a route that burnish does not use."""
        body = {"prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
        _, *rows = self.call("/v1/completions", body)["choices"][0]["prompt_logprobs"]
        return np.array([row[str(token)]["logprob"] for row, token in zip(rows, tokens[1:], strict=True)])
