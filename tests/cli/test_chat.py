"""`burnish chat` from a pipe, against plain transformers."""

import io
import json
import subprocess
import sys

import pytest
from tiny import letter_tokenizer, save_lettered
from transformers import AutoModelForCausalLM

from burnish import Chat
from burnish.cli import main
from burnish.runtime.terminal import visible


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_lettered(tmp_path_factory.mktemp("model"))


@pytest.fixture
def talk(model, monkeypatch, capsys):
    def run(text, *flags, status=0):
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))
        common = f"--model_name_or_path {model} --temperature 0 --max_completion_length 20 --no_bf16"
        assert main(["chat", *common.split(), *flags]) == status
        return capsys.readouterr().out

    return run


def plain_reply(folder, *texts):
    """The greedy answer to a system message and then alternating turns."""
    tokenizer, roles = letter_tokenizer(), ["system", *["user", "assistant"] * len(texts)]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    written = AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=20)
    return tokenizer.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_replies_follow_the_conversation_until_it_is_reset(talk, model, caplog):
    first = plain_reply(model, "Be brief.", "Hi")
    replies = [first, plain_reply(model, "Be brief.", "Hi", first, "a\nb"), plain_reply(model, "Be brief.", "a\nb")]
    assert len(set(replies)) == 3
    out = talk("Hi\n\na\\\nb\n/reset\na\\\nb\n/exit\nunread\n", "--system_prompt", "Be brief.")
    assert out == "".join(visible(reply, "\n\t") + "\n" for reply in replies)
    assert "cut off at 20 tokens" in caplog.text


def test_the_models_text_cannot_steer_the_terminal(talk, monkeypatch):
    monkeypatch.setattr(Chat, "decode", lambda *_, **__: "\x1b[2J\r\x9b\u202e[b]é\n\t\u200d")
    assert talk("Hi") == "\\x1b[2J\\r\\x9b\\u202e[b]é\n\t\u200d\n"


def test_a_model_without_a_template_continues_text(talk, tmp_path, caplog):
    folder = save_lettered(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    assert talk("Hi\nHi\n", "--model_name_or_path", folder) == 2 * talk("Hi\n", "--model_name_or_path", folder)
    assert "continues each line as plain text" in caplog.text
    assert not talk("Hi\n", "--model_name_or_path", folder, "--system_prompt", "Be brief.", status=2)


def test_help_for_the_commands_that_do_not_train_imports_nothing_heavy():
    code = (
        "import sys; from burnish.cli import main\n"
        "assert [main([name, '--help']) for name in ('eval', 'chat', 'merge', 'serve')] == [0] * 4\n"
        "assert not {'torch', 'transformers', 'datasets'} & sys.modules.keys()"
    )
    output = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert all(flag in output for flag in ("--pass_threshold", "--system_prompt", "--base_model_name_or_path"))


def test_a_stop_string_ends_a_reply_even_across_two_writes(talk, model):
    whole = plain_reply(model, "Be brief.", "Hi")
    given = json.dumps({"stop_strings": whole[6:10]})
    out = talk("Hi\n", "--system_prompt", "Be brief.", "--generation_kwargs", given)
    assert out == visible(whole[:10], "\n\t") + "\n"
    assert not talk("Hi\n", "--generation_kwargs", '{"stop_strings": ""}', status=2)
