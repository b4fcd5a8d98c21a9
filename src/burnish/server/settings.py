"""The limits that a server sets its clients, the address that it listens on, and the key that it requires.

The command reads these before torch is imported, so that a wrong flag is reported at once. Import nothing heavy here.
"""

import ipaddress
import os
import socket
from dataclasses import dataclass, fields

from burnish.configs.options import option
from burnish.errors import InputError

MIB = 1024**2
KEY = "TINKER_API_KEY"


class Refusal(InputError):
    """A fault in a request, with an HTTP status other than the usual 422.

    The SDK retries 408, 409, 429 and 5xx for minutes, so none of those may stand for a permanent fault.
    """

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Limits:
    """Bounds what clients may ask for. Each field is a flag of `burnish serve`."""

    max_length: int | None = option(None, "Tokens in a datum, or in a prompt with its sample. Unset: the model's.")
    max_num_samples: int = option(256, "Samples in one request.")
    max_lora_rank: int = option(256, "The rank of an adapter.")
    max_models: int = option(32, "Adapters in training, of all clients together.")
    max_samplers: int = option(16, "Sets of sampler weights that a session keeps in memory.")
    max_queued_requests: int = option(4096, "Unfinished requests of a session.")
    max_request_bytes: int = option(64 * MIB, "The size of a request's body.")
    session_timeout: float = option(300.0, "Seconds of silence that end a session. The SDK speaks every 10.")
    gap_timeout: float = option(30.0, "Seconds that requests wait for an earlier one that has not come.")
    autosave_interval: float = option(600.0, "Seconds after which steps that a client has not saved are saved for it.")
    autosave_ttl: float = option(30 * 24 * 3600.0, "Seconds for which such a checkpoint is kept: 30 days.")

    def __post_init__(self) -> None:
        for name in (limit.name for limit in fields(self)):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"--{name} is {value}. Make it more than 0.")

    @property
    def max_queued_bytes(self) -> int:
        return 16 * self.max_request_bytes

    @property
    def part_bytes(self) -> int:
        """The size at which the SDK splits a batch. It counts only the tensors, so room is left for the rest."""
        return self.max_request_bytes // 2

    def check(self, name: str, what: str, value: int) -> None:
        most = getattr(self, name)
        if not 1 <= value <= most:
            raise InputError(f"{what} is {value}, and this server allows 1 to {most} (--{name}).")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def key_for(host: str) -> str | None:
    """Return the API key from the environment. Only a server on loopback may go without one."""
    key = os.environ.get(KEY) or None
    if key is None and not is_loopback(host):
        raise InputError(
            f"--host {host} would let anyone on the network use this server. Set {KEY} to a long random secret that "
            "starts with tml-, or leave out --host."
        )
    if key is not None and not (key.startswith("tml-") and len(key) > 4 and all("!" <= char <= "~" for char in key)):
        raise InputError(f"The SDK could not send this {KEY}. Make it tml- and then a secret in ASCII, without spaces.")
    return key


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host.") from error
    # Connections inherit this. Without it, the body of each reply would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
