import functools
from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers
from tiny import GPT2, INST

from burnish.chat import Chat


@pytest.fixture(scope="session")
def inst():
    return Chat(transformers.AutoTokenizer.from_pretrained(INST))


@pytest.fixture(scope="session")
def gpt2():
    return Chat(transformers.AutoTokenizer.from_pretrained(GPT2))


@pytest.fixture(scope="session")
def templated():
    """A `Chat` whose template prints the tools and a variable, and forgets what earlier answers had before a `|`."""
    template = (
        "{% if tools %}{{ tools | tojson }}{% endif %}{{ mood | default('') }}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content if loop.last or m.role != 'assistant' else m.content.split('|')[-1] }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return Chat(transformers.AutoTokenizer.from_pretrained(INST), chat_template=template)


@pytest.fixture(scope="session")
def qwen():
    """Makes a `Chat` with one of Qwen's templates, as TRL ships them."""

    @functools.cache
    def make(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(INST)
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        template = Path(find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja"
        return Chat(tokenizer, chat_template=template.read_text(encoding="utf-8"))

    return make
