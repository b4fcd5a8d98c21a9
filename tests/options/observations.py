"""What an option may change. Each function makes a run out of a `Setup`, and returns one thing that a user can see.

None of them returns a time, or a copy of the options, since those would differ even if the option were ignored.
"""

import io
import json
import logging
import os
import re
import sys
import threading
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import MagicMock, patch

import agents
import pictured
import pytest
import torch
import transformers
from hub_stand_in import standing_in
from options.setups import OUTPUT, token_sum
from plain import flat_weights
from ranks import on_ranks
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState
from vllm_stand_in import StandIn

from burnish import InputError
from burnish.model.memory.host import is_on_host
from burnish.runtime.logs import recording


def weights(setup):
    """How the model's weights moved."""
    trainer = setup.build()
    before = flat_weights(trainer.model)
    trainer.train()
    return flat_weights(trainer.model) - before


def critic(setup):
    """How the critic's weights moved."""

    def saved():
        trainer.save_model(OUTPUT / "saved")
        tensors = load_file(OUTPUT / "saved/critic/model.safetensors")
        return torch.cat([tensors[name].flatten() for name in sorted(tensors)])

    trainer = setup.build()
    before = saved()
    trainer.train()
    return saved() - before


def samples(setup):
    """The completions that the reward function was given, in training and in evaluation."""
    seen = []

    def reward(completion_ids, **_):
        seen.extend(map(list, completion_ids))
        return token_sum(completion_ids)

    setup.build(reward_funcs=reward).train()
    return seen


def tool_episodes(setup):
    """The completions of a model that calls the tool `act` in every turn."""
    seen = []

    def reward(completions, **_):
        seen.extend(completions)
        return [0.0] * len(completions)

    trainer = setup.build(reward_funcs=reward)
    with agents.scripted(trainer.chat, agents.call("act")):
        trainer.train()
    return seen


def logs(setup):
    trainer = setup.build()
    trainer.train()
    is_time = re.compile("time|per_second").search
    return [{name: f"{v}" for name, v in entry.items() if not is_time(name)} for entry in trainer.state.log_history]


def files(setup):
    """Apart from those of the run's record, which has a file of warnings only the first time that one is given."""
    setup.build().train()
    return sorted(path for path in OUTPUT.rglob("*") if path.parent.name != "record")


def recorded_name(setup):
    setup.build().train()
    return json.loads(next(OUTPUT.rglob("run.json")).read_text())["name"]


def saved_pad_token(setup):
    setup.build().save_model(OUTPUT)
    return transformers.AutoConfig.from_pretrained(OUTPUT).pad_token_id


def saved_dtype(setup):
    setup.build().save_model(OUTPUT)
    return {tensor.dtype for tensor in load_file(OUTPUT / "model.safetensors").values()}


def forward_passes(setup):
    """The shape of every input to one of the model's layers."""
    trainer, shapes = setup.build(), []
    trainer.model.model.layers[0].mlp.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    trainer.train()
    return shapes


def offloading(setup):
    """Whether the passes' inputs, and the masters, went to the memory that stands for the host's."""
    trainer = setup.build()
    trainer.train()
    return trainer.learner.memory.savings(1).offloaded, any(map(is_on_host, trainer.model.parameters()))


def compute_metrics_calls(setup):
    calls = []

    def compute_metrics(prediction, compute_result=None):
        calls.append((type(prediction.predictions), len(prediction.predictions), prediction.inputs is None))
        return {}

    setup.build(compute_metrics=compute_metrics).evaluate()
    return calls


class _StepCounter(TrainerCallback, ExportableState):
    count = 0

    def on_step_end(self, *_, **__):
        self.count += 1

    def state(self):
        return {"args": {}, "attributes": {"count": self.count}}


def steps_of_a_second_run(setup):
    """What a callback counts in a run of three steps, where an earlier run has left a checkpoint after one."""
    setup.build(callbacks=[_StepCounter()], save_strategy="steps", resume_from_checkpoint=None).train()
    trainer = setup.build(callbacks=[_StepCounter()], max_steps=3)
    trainer.train()
    return trainer.pop_callback(_StepCounter).count


def printed(pattern):
    """Makes an observation of the matches in what a run prints."""

    def observe(setup):
        with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
            setup.build().train()
        return re.findall(pattern, output.getvalue())

    return observe


def notice(pattern):
    """Makes an observation of the notices and warnings that match."""

    def observe(setup):
        with recording() as notices:
            setup.build().train()
        return [message for _, message in notices if re.search(pattern, message)]

    return observe


def refusal(pattern):
    """Makes an observation of the match in a run's error, which is None if the run trains."""

    def observe(setup):
        try:
            setup.build().train()
        except InputError as error:
            if found := re.search(pattern, str(error)):
                return found[0]
            raise
        return None

    return observe


def levels_of_notices(setup):
    logger, handler, levels = logging.getLogger("burnish"), logging.Handler(), set()
    handler.emit = lambda record: levels.add(record.levelname)
    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        stack.callback(logger.removeHandler, handler)
        logger.addHandler(handler)
        setup.build().train()
    return levels - {"WARNING"}  # which are given only once in a process


def rows_formatted_by_workers(setup):
    marker, trainers_pid = OUTPUT / "worker", os.getpid()

    def formatting_func(row):
        if os.getpid() != trainers_pid:
            marker.touch()
        return "text"

    setup.build(train_dataset=[{"number": number} for number in range(600)], formatting_func=formatting_func)
    return marker.exists()


def images_behind_urls(setup):
    pictured.noise(0).save(OUTPUT / "image.png")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=OUTPUT)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        row = {"messages": pictured.says("What is it?") + pictured.answer("Noise.")}
        row["image"] = f"http://127.0.0.1:{server.server_port}/image.png"
        try:
            with patch.dict(os.environ, no_proxy="127.0.0.1"):
                return refusal("is a URL")(setup(train_dataset=[row]))
        finally:
            server.shutdown()


def shards(setup):
    """How one weight is divided among the processes, if it is."""
    weight = setup.build().model.model.layers[0].mlp.down_proj.weight
    return (str(weight.placements), weight.device_mesh.shape) if isinstance(weight, DTensor) else None


def on_two_ranks(observe):
    return lambda setup: on_ranks(2, lambda: observe(setup))


# The hub, trackers and vLLM servers are stand-ins.


def hub_contents(setup):
    """Uploads are held up until training ends, so each save finds the last upload still under way."""

    class Release(TrainerCallback):
        def on_train_end(self, *_, **__):
            hub.gate.set()

    with pytest.MonkeyPatch.context() as monkeypatch, standing_in(monkeypatch) as hub:
        hub.gate.clear()
        setup.build(callbacks=[Release()]).train()
    return hub.private, {branch: sorted(contents) for branch, contents in hub.files.items()}, hub.messages


def hubs_refusal(setup):
    with pytest.MonkeyPatch.context() as monkeypatch, standing_in(monkeypatch):
        return refusal("Cannot push")(setup)


def trackio_calls(setup):
    trackio = MagicMock(__version__="1.0.0")
    trackio.context_vars.current_space_id.get.return_value = trackio.freeze.return_value = "me/space"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(sys.modules, "trackio", trackio)
        monkeypatch.setattr("transformers.integrations.integration_utils.is_trackio_available", lambda: True)
        monkeypatch.setattr("transformers.modelcard.AUTOGENERATED_TRAINER_COMMENT", "")  # which the callback extends
        setup.build().train()
    return trackio.init.call_args_list, trackio.freeze.call_args_list


def with_server(observe, **flags):
    """Makes an observation of a run that is given the address of a vLLM server with these flags."""

    def served(setup):
        with StandIn("model", **flags) as server:
            return observe(setup(vllm_server_base_url=server.url))

    return served


def server_routes(setup):
    with StandIn("model") as server:
        setup.build(vllm_server_base_url=server.url).train()
    return set(server.routes) - {"/health"}


def folders_of_served_weights(setup):
    folders = set()
    with StandIn("model") as server:
        server.on_token = lambda _: folders.update(path.parts[1] for path in OUTPUT.rglob("*.safetensors"))
        setup.build(vllm_server_base_url=server.url).train()
    return folders


# These options do their work on a GPU, so only the last step before the GPU can be seen.


def torchs_fp32_precision(setup):
    with (
        patch("transformers.training_args.is_torch_tf32_available", lambda: True),
        torch.backends.flags(fp32_precision="ieee"),
    ):
        setup.build().train()
        return torch.backends.fp32_precision


def torchs_deterministic_mode(setup):
    with patch.dict(os.environ), torch.backends.cudnn.flags():
        try:
            setup.build().train()
            return torch.are_deterministic_algorithms_enabled()
        finally:
            torch.use_deterministic_algorithms(False)


def notice_of_an_unused_device(setup):
    with patch("torch.accelerator.current_accelerator", lambda **_: torch.device("mps")), recording() as notices:
        setup.build()
    return [message for _, message in notices if "mps device" in message]


def calls_of_compiled_functions(setup):
    calls = []

    def compile(function, **_):
        return lambda *args, **kwargs: calls.append(function) or function(*args, **kwargs)

    with patch("torch.compile", compile):
        trainer = setup.build()
        calls.clear()
        trainer.train()
    return len(calls)
