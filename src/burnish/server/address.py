"""Where a server listens, and the key that it needs there. It imports nothing heavy, so that faults show at once."""

import ipaddress
import os
import socket

from burnish.errors import InputError

KEY = "TINKER_API_KEY"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def key_for(host: str) -> str | None:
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
