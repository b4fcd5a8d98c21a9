"""Reads the addresses of vLLM servers as people type them. They may hold passwords, so no message quotes one."""

import base64
import re
from collections.abc import Iterable
from urllib.parse import unquote, urlsplit

from burnish.errors import InputError

_ROUTE = r"(/v1(/chat)?(/completions)?)?/*$"  # as clients of the OpenAI protocol are given it


def addresses(given: str | Iterable[str]) -> list[str]:
    """Check and list the addresses in a string, separated by commas, or in a list."""
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    found = [address for each in listed for address in re.split(r"[,\s]+", str(each)) if address]
    urls = [split_address(address)[0] for address in found]
    if not urls:
        raise InputError("No vLLM server is named. Give an address such as http://sampler-1:8000.")
    if twice := [url for url in urls if urls.count(url) > 1]:
        raise InputError(f"The vLLM server {twice[0]} is named twice. Name each once.")
    return found


def split_address(address: str) -> tuple[str, str | None]:
    """Return the address to call, and the header for any user and password in it."""
    try:
        parts = urlsplit(address if "://" in address else f"http://{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = None
    is_hidden = "@" not in address or ("://" in address and host and "@" not in parts.path)  # or records would show it
    if not host or not is_hidden or parts.scheme not in ("http", "https") or parts.query or parts.fragment:
        raise InputError(  # the address is not quoted, since it may hold a password
            "A vLLM server's address is not valid. Write each as http://HOST:PORT, with no query, and "
            "percent-encode any user and password."
        )
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)  # what a server listens on, and cannot be called at
    place = (f"[{host}]" if ":" in host else host) + (f":{port}" if port is not None else "")
    url = f"{parts.scheme}://{place}{re.sub(_ROUTE, '', parts.path)}"
    if parts.username is None:
        return url, None
    login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    return url, "Basic " + base64.b64encode(login.encode()).decode()
