"""`burnish serve` reads its flags, and starts a server for the Tinker SDK."""

import importlib.util
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

from burnish.cli.arguments import ModelConfig, init_kwargs
from burnish.cli.help import asks_for_help, command_help
from burnish.cli.launching import LaunchArguments
from burnish.cli.method import hide_loading_bars
from burnish.cli.parser import apply_environment, fill, read_command_line
from burnish.configs.options import check_values, option
from burnish.configs.types import PositiveInt
from burnish.errors import InputError
from burnish.runtime.logs import log
from burnish.runtime.terminal import print_result
from burnish.server.settings import KEY, Limits, key_for

if TYPE_CHECKING:
    from burnish.server.hosted_model import HostedModel

_NEEDS = ("fastapi", "tinker", "uvicorn")
_CLOSING = (
    f"Clients must send the key in {KEY}, if it is set here or in an --env_file. Any --host but loopback needs one."
)


@dataclass
class ServeArguments:
    model_name_or_path: list[str] | None = option(None, "The base models to offer: hub names or saved folders.")
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "The port. 0 takes a free one, and prints it.")
    output_dir: str = option("server_output", "Where checkpoints and their index are kept.")

    def __post_init__(self) -> None:
        if not self.model_name_or_path:
            raise InputError("--model_name_or_path is missing. Give one or more hub names or saved folders.")


@dataclass
class LearnerArguments:
    bf16: bool | None = option(None, "Compute in bfloat16. Unset: wherever the hardware is fast at it.")
    fp16: bool | None = option(None, "Compute in float16. Unset: on a GPU without bf16, unless bf16 is set.")
    use_cpu: bool = option(False, "Leave the GPU alone.")
    trust_remote_code: bool = option(False, "Run Python code that ships with a model or its tokenizer.")
    micro_batch_tokens: PositiveInt | None = option(None, "Tokens in one forward pass. Changes memory, not the update.")
    fsdp: str | None = option(None, "Shard the weights, as in training.", nargs="?", const="full_shard")
    tensor_parallel_size: PositiveInt = option(1, "Processes that split each layer among them.")
    pipeline_parallel_size: PositiveInt = option(1, "Processes that each hold some of the layers. Needs megatron.")
    learner_backend: Literal["torch", "megatron"] = option("torch", "What runs the model: torch or megatron.")
    # Without a help text, --help lists these by name alone.
    fsdp_config: dict[str, Any] | str | None = None
    activation_checkpointing: bool | None = None
    layout: Literal["tree", "packed", "rows"] | None = None
    model_revision: str | None = None
    attn_implementation: str | None = None
    model_init_kwargs: dict[str, Any] | None = None
    parallelism_config: ClassVar[None] = None

    def __post_init__(self) -> None:
        check_values(self)

    def options(self) -> dict[str, Any]:
        """Return the options for a `HostedModel`."""
        from burnish.configs.parallel import fsdp_settings, parallel_of

        shared = {name: value for name, value in vars(self).items() if name in ModelConfig.__dataclass_fields__}
        if (fsdp := fsdp_settings(cast(Any, self))) is None and self.fsdp_config:
            raise InputError("--fsdp_config has no effect without --fsdp. Add that, or remove it.")
        recomputes = self.activation_checkpointing
        as_given = "bf16", "fp16", "trust_remote_code", "micro_batch_tokens", "layout"
        return {
            "model_init_kwargs": init_kwargs(
                ModelConfig(**shared), self.model_init_kwargs, use_cpu=self.use_cpu, bf16=self.bf16, fp16=self.fp16
            ),
            "device": "cpu" if self.use_cpu else None,
            "parallel": parallel_of(cast(Any, self)),
            "activation_checkpointing": (fsdp or {}).get("activation_checkpointing")
            if recomputes is None
            else recomputes,
            **{name: getattr(self, name) for name in as_given},
        }


_SECTIONS = {"Server": ServeArguments, "Limits": Limits, "Learner": LearnerArguments, "Several GPUs": LaunchArguments}


def run(name: str, summary: str, words: list[str]) -> int | None:
    if asks_for_help(words):
        print_result(command_help(name, summary, _SECTIONS, _CLOSING))
        return None
    settings, variables = apply_environment(*read_command_line(words))
    flags, limits, learner, launch = fill(list(_SECTIONS.values()), settings)
    if not all(map(importlib.util.find_spec, _NEEDS)):
        raise InputError("burnish serve needs FastAPI, uvicorn and the Tinker SDK: pip install 'burnish[server]'")
    if key := key_for(flags.host):
        variables |= {KEY: key}  # a rank on another machine does not inherit it
    status: int | None = launch.launch(
        [name, *words], variables, recovery=None, use_gpu=not learner.use_cpu, engine=learner.learner_backend
    )
    if status is not None:
        return status

    from burnish.server.lifecycle import serve

    load = partial(_load, flags.model_name_or_path, learner.options(), limits.max_length)
    folder = Path(flags.output_dir).expanduser().absolute()
    return serve(load, host=flags.host, port=flags.port, key=key, folder=folder, limits=limits)


def _load(models: list[str], options: dict[str, Any], max_length: int | None) -> list["HostedModel"]:
    from burnish.server.hosted_model import HostedModel

    hide_loading_bars()
    hosted_models = [HostedModel(model, options) for model in dict.fromkeys(models)]
    for hosted in hosted_models:
        if max_length is not None and max_length > hosted.max_length:
            log.warning("%s takes %d tokens, so that is its limit.", hosted.name, hosted.max_length)
        hosted.max_length = min(max_length or hosted.max_length, hosted.max_length)
    return hosted_models
