from dataclasses import dataclass
from urllib.parse import quote_plus

import pytest

from burnish.errors import InputError
from burnish.runtime.redaction import HIDDEN, redacted, remember, without_known, without_secrets

KEY = "Zq81vLm0Tt7xWp42Rk"


@pytest.mark.parametrize(
    "name",
    [
        "openai_key",
        "judge_api_key",
        "apiKey",
        "OPENAI_APIKEY",
        "X-Api-Key",
        "hub_token",
        "authToken",
        "client_secret",
        "db_password",
        "PGPASSWORD",
        "MYSQL_PWD",
        "passphrase",
        "Authorization",
        "credentials",
        "cookie",
        "github_pat",
        "sentry_dsn",
        "api_keys",
        "OPENAI_API_KEY_2",
        "DB_PASS",
    ],
)
def test_an_option_is_hidden_by_its_name(name):
    assert redacted({"nested": [{name: "abc"}]}) == {"nested": [{name: HIDDEN}]}


@pytest.mark.parametrize("name", ["key", "HF_TOKEN_WRITE", "second_pass", "cache_key"])
def test_the_value_decides_where_the_name_does_not(name):
    assert redacted({name: KEY}) == {name: HIDDEN}
    assert redacted({name: "answer"}) == {name: "answer"}


def test_ordinary_options_stay():
    options = {"max_new_tokens": 8, "pad_token": "PAD", "tool_token": "<tool>", "prompt_key": "question", "token": True}
    options |= {"tokenizer": "Qwen/Qwen2.5-0.5B-Instruct", "PWD": "/home/a", "cost_per_token": 0.1, "monkey": "see"}
    options |= {"HF_TOKEN_PATH": "/home/user1/.cache/token", "level": "token", "stop_tokens": ["<|reserved_12|>"]}
    remember(options)
    assert redacted(options) == options


@pytest.mark.parametrize(
    "message",
    [
        f"401 Client Error for url: https://example.invalid/v1?q=cats&k={KEY}",
        f"Max retries exceeded with url: /v1/search?k={KEY} (Caused by a timeout)",
        f"postgres://me:{KEY}@example.invalid/db",
        f"sent {{'Authorization': 'Bearer {KEY}'}}",
        f'{{"error": {{"api_key": "{KEY}"}}}}',
        f"x-api-key: {KEY}",
        f"Client(password='{KEY}')",
        f"Command '['fetch', '--token', '{KEY}']' returned 1",
        f"{KEY} is wrong in https://example.invalid/?api_key={KEY}",
        f"Incorrect API key provided: sk-proj-{KEY}{KEY}.",
        f"-----BEGIN RSA PRIVATE KEY-----\n{KEY}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_secret_in_a_message_is_told_by_its_shape(message):
    assert KEY not in redacted(message) + str(InputError(message))
    assert redacted(redacted(message)) == redacted(message)


@pytest.mark.parametrize(
    "message",
    [
        "model = load(name, token=token, key=len)",
        "Unexpected token: expected a name. KeyError: 'answer'. Basic arithmetic is needed.",
        "eos_token='<|im_end|>' is unknown. Set --hub_token or log in, and give --api_key KEY.",
        "Unexpected token: 'return'. Missing key: 'model.layers.0.mlp.weight'. KeyError: 'order-2024-000123456'",
        "See https://example.invalid/docs#tokens and ask me@example.invalid.",
    ],
)
def test_an_ordinary_message_stays(message):
    assert redacted(message) == message


def test_a_known_value_is_hidden_in_any_text_and_spelling(monkeypatch):
    @dataclass
    class Options:
        judge: dict

    monkeypatch.setenv("SEARCH_TOKEN", "from/the environment+1")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:in-an-address-2@example.invalid")
    remember(Options({"headers": {"Authorization": f"Bearer {KEY}"}}))
    texts = [KEY, "from/the environment+1", quote_plus("from/the environment+1"), "in-an-address-2"]
    assert without_secrets({"rows": [f"a {text} b" for text in texts]}) == {"rows": [f"a {HIDDEN} b"] * 4}


def test_data_stays_as_it_is(monkeypatch):
    for name, value in {"USE_TOKEN": "1", "DB_PASSWORD": "swordfish", "OPENAI_API_KEY": "EMPTY"}.items():
        monkeypatch.setenv(name, value)
    row = {
        "key": KEY,
        "password": "1 swordfish is EMPTY",
        "code": "login(token='abcdef12')  # task-management-system-2",
    }
    row |= {"link": "https://example.invalid/search?q=cats&key=name&page=2 or ssh://git@example.invalid", "n": 1}
    assert without_secrets(row) == row
    assert redacted({"swordfish": "refused swordfish, not swordfishes"}) == {
        "swordfish": f"refused {HIDDEN}, not swordfishes"
    }
    assert without_secrets("see https://a.invalid/?q=1&api_key=x9") == f"see https://a.invalid/?q=1&api_key={HIDDEN}"


@pytest.mark.parametrize("name", ["api_key_openai", "password_db", "PASSWORD_FOR_JUDGE", "auth_header", "Pwd"])
def test_a_name_may_go_on_after_the_word_that_gives_it_away(name):
    assert redacted({name: "Tr0ub4dor&3"}) == {name: HIDDEN}


def test_a_connection_string_and_a_token_header_are_hidden():
    assert (
        redacted("Server=a;Uid=b;Pwd=Tr0ub4dorX; Token abcdEFGH1234") == f"Server=a;Uid=b;Pwd={HIDDEN}; Token {HIDDEN}"
    )


def test_markers_and_columns_among_the_options_still_reach_the_model():
    options = {"instruction_key": "### Instruction:", "final_token": "Final Answer:", "chosen_key": "chosen_reply_text"}
    options |= {"api_key_env": "JUDGE_API_KEY", "password_file": "/run/secrets/db", "secret_word": "Rumpelstiltskin 2"}
    options |= {"title": "Basic Authentication", "OLDPWD": "/home/user1", "PWD": "C:\\Users\\user1"}
    remember(options)
    assert redacted(options) == options
    assert without_known(text := " ".join(options.values())) == text


def test_a_model_reads_its_own_query_in_an_error_but_no_credential():
    ordinary = "404 for https://example.invalid/find?q=black+cats%21&page=2&date=2024-01-31"
    assert redacted(ordinary, keep_queries=True) == ordinary
    for name, value in {
        "k": KEY,
        "key": "opensesame",
        "api_key": "x9",
        "X-Amz-Signature": "ab",
        "c": "a1-b2-c3-d4",
    }.items():
        assert redacted(f"{ordinary}&{name}={value} failed", keep_queries=True) == f"{ordinary}&{name}={HIDDEN} failed"
