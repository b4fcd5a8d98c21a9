"""The options that send a method's sampling to vLLM servers."""

import os
from dataclasses import dataclass

from burnish.configs.base import Condition, option
from burnish.configs.options import POSITIVE, SWITCH, Ledger, Values, honoured, integer, one_of, without_effect
from burnish.errors import InputError
from burnish.runtime.logs import warn_once
from burnish.runtime.urls import addresses

_SERVERS = 'use_vllm and vllm_mode="server"'
_OF_THE_SERVER = "No effect: a server takes this from `vllm serve`."
_PATH = Values(lambda value: isinstance(value, str | os.PathLike), "a path").or_none()

VLLM_LEDGER: Ledger = (
    honoured("use_vllm", SWITCH)
    | honoured("vllm_mode", one_of("server", "colocate"))
    | honoured("vllm_server_base_url vllm_server_host")  # checked below, by messages that do not quote a password
    | honoured("vllm_server_port", integer(lambda value: 0 < value < 2**16, "from 1 to 65535"))
    | honoured("vllm_server_timeout", POSITIVE)
    | honoured("vllm_weights_dir", _PATH)
    | honoured("vllm_weight_transfer", one_of("folder", "merged", "nccl"))
    | without_effect("vllm_structured_outputs_regex", "No sampler is held to a pattern. With use_vllm it is refused.")
    | without_effect(
        """vllm_model_impl vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_max_model_length
        vllm_tensor_parallel_size vllm_group_port"""
    )
)


@dataclass
class VLLMOptions:
    use_vllm: bool = option(False, 'With vllm_mode="server", sample on vLLM servers.')
    vllm_mode: str = option("colocate", "server: running `vllm serve` processes. colocate: the built-in sampler.")
    vllm_server_base_url: None | str | list[str] = option(  # noqa: RUF036, as HfArgumentParser fails on None last
        None, "The servers' addresses, in a list or separated by commas."
    )
    vllm_server_host: str = option("0.0.0.0", "The one server's host, if vllm_server_base_url is unset.")
    vllm_server_port: int = option(8000, "The one server's port, if vllm_server_base_url is unset.")
    vllm_server_timeout: float = option(240.0, "Seconds for which a server may be silent, or none may be left.")
    vllm_weights_dir: str | None = option(None, "A folder that the servers can read. Unset: one in output_dir.")
    vllm_weight_transfer: str = option("folder", "folder; merged, which sends an adapter within the model; or nccl.")
    vllm_group_port: int = option(51216, "No effect: the nccl transfer chooses its own ports.")
    vllm_structured_outputs_regex: str | None = option(None, "Not supported: hold completions to a pattern.")
    vllm_model_impl: str = option("vllm", _OF_THE_SERVER)
    vllm_enable_sleep_mode: bool = option(False, _OF_THE_SERVER)
    vllm_gpu_memory_utilization: float = option(0.3, _OF_THE_SERVER)
    vllm_max_model_length: int | None = option(None, _OF_THE_SERVER)
    vllm_tensor_parallel_size: int = option(1, _OF_THE_SERVER)

    @property
    def _samples_from_policy(self) -> bool:
        """Any other weights are sampled by the built-in sampler."""
        return True

    @property
    def uses_vllm_servers(self) -> bool:
        return bool(self.use_vllm) and self.vllm_mode == "server" and self._samples_from_policy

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

    def _vllm_tunings(self) -> list[Condition]:
        asked = self.use_vllm and self.vllm_mode == "server"
        return [
            ("use_vllm", self._samples_from_policy, "samples from the model that is trained"),
            ("vllm_server_base_url vllm_server_host vllm_server_port", asked, _SERVERS),
            ("vllm_weights_dir vllm_weight_transfer", asked, _SERVERS),
        ]
