"""The options of every method that samples: the limits on an episode, and the vLLM servers that may write it."""

from dataclasses import dataclass
from typing import Annotated

from burnish.configs.options import option
from burnish.configs.rules import Ignored, Needs, NoEffect, integer, one_of, path
from burnish.configs.types import NonNegativeInt, PositiveFloat, PositiveInt
from burnish.errors import InputError
from burnish.runtime.logs import warn_once
from burnish.runtime.urls import addresses

_OF_THE_SERVER = "No effect: a server takes this from `vllm serve`."
_POLICY_SAMPLES = Needs(
    lambda args: args.samples_from_policy, "samples from the model that is trained", only_warns=True
)
_SERVERS = Needs(
    lambda args: args.use_vllm and args.vllm_mode == "server", 'use_vllm and vllm_mode="server"', only_warns=True
)


@dataclass
class VLLMOptions:
    """The options that send a method's sampling to vLLM servers."""

    use_vllm: Annotated[bool, _POLICY_SAMPLES] = option(False, 'With vllm_mode="server", sample on vLLM servers.')
    vllm_mode: Annotated[str, one_of("server", "colocate")] = option(
        "colocate", "server: running `vllm serve` processes. colocate: the built-in sampler."
    )
    # `vllm_addresses` checks the next two, with messages that do not quote a password.
    vllm_server_base_url: Annotated[None | str | list[str], _SERVERS] = option(  # noqa: RUF036, as HfArgumentParser fails on None last
        None, "The servers' addresses, in a list or separated by commas."
    )
    vllm_server_host: Annotated[str, _SERVERS] = option(
        "0.0.0.0", "The one server's host, if vllm_server_base_url is unset."
    )
    vllm_server_port: Annotated[int, integer(lambda value: 0 < value < 2**16, "from 1 to 65535"), _SERVERS] = option(
        8000, "The one server's port, if vllm_server_base_url is unset."
    )
    vllm_server_timeout: PositiveFloat = option(240.0, "Seconds that a server may stay silent, or all may be down.")
    vllm_weights_dir: Annotated[str | None, path(), _SERVERS] = option(
        None, "A folder for the weights, which the servers can read. Unset: one in output_dir."
    )
    vllm_weight_transfer: Annotated[str, one_of("folder", "merged", "nccl"), _SERVERS] = option(
        "folder", "How weights reach the servers. merged sends an adapter folded into the model."
    )
    vllm_group_port: Ignored[int] = option(51216, "No effect: the nccl transfer chooses its own ports.")
    vllm_structured_outputs_regex: Annotated[
        str | None, NoEffect("No sampler is held to a pattern. With use_vllm it is refused.")
    ] = option(None, "Not supported: hold completions to a pattern.")
    vllm_model_impl: Ignored[str] = option("vllm", _OF_THE_SERVER)
    vllm_enable_sleep_mode: Ignored[bool] = option(False, _OF_THE_SERVER)
    vllm_gpu_memory_utilization: Ignored[float] = option(0.3, _OF_THE_SERVER)
    vllm_max_model_length: Ignored[int | None] = option(None, _OF_THE_SERVER)
    vllm_tensor_parallel_size: Ignored[int] = option(1, _OF_THE_SERVER)

    @property
    def samples_from_policy(self) -> bool:
        """Whether the weights that are trained write the samples. Any others are sampled by the built-in sampler."""
        return True

    @property
    def uses_vllm_servers(self) -> bool:
        return bool(self.use_vllm) and self.vllm_mode == "server" and self.samples_from_policy

    @property
    def vllm_addresses(self) -> list[str]:
        if self.vllm_server_base_url is not None:
            return addresses(self.vllm_server_base_url)
        host = str(self.vllm_server_host)
        if "@" in host or "/" in host or host.count(":") == 1:
            raise InputError("vllm_server_host is more than a host. Give a whole address as vllm_server_base_url.")
        return addresses(f"{f'[{host}]' if host.count(':') > 1 else host}:{self.vllm_server_port}")

    def _check_vllm(self) -> None:
        if not self.use_vllm:
            return
        if self.vllm_structured_outputs_regex is not None:
            raise InputError(
                "vllm_structured_outputs_regex is not supported: the loss would not know which tokens the pattern "
                "ruled out. Leave it out, and reward the format."
            )
        if self.uses_vllm_servers:
            self.vllm_addresses  # noqa: B018, as it raises
        elif self.vllm_mode == "colocate":
            warn_once(
                'vllm_mode="colocate" samples with the built-in engine, on the weights that are trained. '
                'To use running vLLM servers, set vllm_mode="server".'
            )


@dataclass
class EpisodeOptions:
    """The limits on an episode, and how far ahead of training it may be sampled."""

    max_tool_calling_iterations: NonNegativeInt | None = option(None, "The most turns whose tool calls are answered.")
    max_turns: PositiveInt | None = option(100, "The most assistant turns in an episode.")
    tool_timeout: PositiveFloat | None = option(60.0, "Seconds for a tool call. After that the model reads an error.")
    environment_timeout: PositiveFloat | None = option(600.0, "Seconds for an environment's calls, other than tools.")
    max_tool_result_length: PositiveInt | None = option(10_000, "Characters of a tool's result that the model sees.")
    max_staleness: NonNegativeInt = option(
        0, "Optimizer steps by which sampling and rewards may run ahead of training."
    )


@dataclass
class RolloutOptions(EpisodeOptions, VLLMOptions):
    """Both groups together, as the methods that sample and `burnish eval` have them."""
