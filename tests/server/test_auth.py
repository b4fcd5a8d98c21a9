import asyncio
import importlib.util
import socket

import pytest
from starlette.requests import Request
from starlette.responses import Response

from burnish.cli import main
from burnish.errors import InputError
from burnish.server.auth import AuthMiddleware
from burnish.server.settings import Limits, key_for, listen

KEY = "tml-secret"


def ask(key, headers, chunks=(b"body",), method="POST", path="/route"):
    """The status, the reply, the chunks that nobody read, and what was reported as oversized."""
    unread, sent, oversized = list(chunks), [], []

    async def echo(scope, receive, send):
        await Response(await Request(scope, receive).body())(scope, receive, send)

    async def receive():
        return {"type": "http.request", "body": unread.pop(0), "more_body": bool(unread)}

    async def send(message):
        sent.append(message)

    raw = [(name.encode(), value.encode()) for name, value in ({"host": "127.0.0.1:8000"} | headers).items()]
    middleware = AuthMiddleware(echo, key, ["/health"], 10, lambda head, _: oversized.append(head))
    asyncio.run(middleware({"type": "http", "method": method, "path": path, "headers": raw}, receive, send))
    return sent[0]["status"], sent[1]["body"], unread, oversized


@pytest.mark.parametrize("given", [None, "", "tml-wrong", KEY[:-1], KEY + "x", "tml-é"])
def test_a_wrong_key_is_refused_before_the_body_is_read(given):
    status, reply, unread, _ = ask(KEY, {} if given is None else {"x-api-key": given})
    assert (status, unread) == (401, [b"body"])
    assert KEY.encode() not in reply


def test_only_getting_an_open_path_needs_no_key():
    assert ask(KEY, {}, method="GET", path="/health")[0] == 200
    assert ask(KEY, {}, method="POST", path="/health")[0] == 401
    assert ask(KEY, {}, method="GET", path="/health/more")[0] == 401
    assert ask(KEY, {"x-api-key": KEY, "host": "trainer.example"})[0] == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": "tml-any"}, 200),
        ({"x-api-key": "tml-any", "host": "localhost:8000"}, 200),
        ({"x-api-key": "tml-any", "host": "[::1]:8000"}, 200),
        ({}, 401),
        ({"x-api-key": "tml-any", "origin": "http://localhost:3000"}, 403),
        ({"x-api-key": "tml-any", "host": "page.example:8000"}, 403),
        ({"x-api-key": "tml-any", "host": "127.0.0.1.page.example"}, 403),
    ],
)
def test_without_a_key_programs_are_served_and_web_pages_are_not(headers, status):
    assert ask(None, headers)[0] == status


def test_a_body_is_limited_by_what_arrives():
    headers = {"x-api-key": KEY, "content-length": "1"}
    assert ask(KEY, headers, [b"01234", b"56789"]) == (200, b"0123456789", [], [])
    status, reply, unread, oversized = ask(KEY, headers, [b"01234", b"567890", b"12"])
    assert (status, unread, oversized) == (413, [], [b"0123456789012"])
    assert b"--max_request_bytes" in reply


def test_another_address_needs_a_key(monkeypatch):
    monkeypatch.setenv("TINKER_API_KEY", "")
    assert [key_for(host) for host in ("127.0.0.1", "::1", "localhost")] == [None] * 3
    for host in ("0.0.0.0", "::", "", "trainer.example"):
        with pytest.raises(InputError, match="Set TINKER_API_KEY"):
            key_for(host)
    monkeypatch.setenv("TINKER_API_KEY", KEY)
    assert key_for("0.0.0.0") == KEY
    monkeypatch.setenv("TINKER_API_KEY", "hunter2")
    with pytest.raises(InputError, match="tml-") as error:
        key_for("127.0.0.1")
    assert "hunter2" not in str(error.value)


def test_a_port_in_use_is_one_message():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="another --port"):
        listen("127.0.0.1", taken.getsockname()[1])


def test_a_limit_must_allow_something():
    with pytest.raises(InputError, match="--max_models is 0"):
        Limits(max_models=0)


def test_a_missing_extra_is_one_message(monkeypatch, capsys):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "tinker" else find(name, *rest)
    )
    assert main(["serve", "--model_name_or_path", "any"]) == 2
    assert capsys.readouterr().err.endswith("pip install 'burnish[server]'\n")
