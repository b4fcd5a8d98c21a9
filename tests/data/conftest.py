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
