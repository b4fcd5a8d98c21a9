"""The guide's trainer, on two ranks, against two stand-ins that are set up as the guide's `vllm serve` would be."""

import re
from pathlib import Path

from docs.listed import slow_check
from docs.manual import steps
from vllm_stand_in import StandIn


def stand_in_for(command):
    return StandIn(
        re.search(r"vllm serve (\S+)", command)[1],
        dev_mode="VLLM_SERVER_DEV_MODE=1" in command,
        scale_out="--enable-scale-out" in command,
        lora="--enable-lora" in command,
        logprobs_mode=re.search(r"--logprobs-mode (\S+)", command)[1],
        max_model_len=int(re.search(r"--max-model-len (\d+)", command)[1]),
    )


def test_the_trainer_samples_on_the_servers(reader, tmp_path):
    serve, train = (step.text for step in steps("docs/guides/vllm.md") if slow_check(step) == Path(__file__).name)
    with stand_in_for(serve) as first, stand_in_for(serve) as second:
        command, count = re.subn(r"http://\S+", f"{first.url},{second.url}", train)
        assert count == 1
        command = command.replace("/shared/", f"{tmp_path}/").replace("--num_processes 8", "--num_processes 2")
        reader.shell(f"{command} --max_steps 3")
        assert first.answered or second.answered
    assert Path("improved/model.safetensors").is_file()
