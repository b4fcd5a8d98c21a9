"""Templates of kinds that the corpus lacks, and replies that no template would write."""

import pytest
from chat.corpus import byte_tokenizer, tokenizer_for

import burnish
from burnish import Chat, InputError
from burnish.chat.template import Template

ASKED = [{"role": "user", "content": "One?"}]
CHAT = [*ASKED, {"role": "assistant", "content": "1"}, *ASKED, {"role": "assistant", "content": "2"}]
JSON_CALL = "<call>{{c.function|tojson}}</call>"
TAGGED_CALL = (
    "<use><{{c.function.name}}>{% for k, v in c.function.arguments.items() %}"
    "<{{k}}>{{v if v is string else v|tojson}}</{{k}}>{% endfor %}</{{c.function.name}}></use>"
)


def template(header="<|s|>{{m.role}}:", call=JSON_CALL, end="<|e|>", last=""):
    return (
        f"{{{{tools|tojson if tools}}}}{{% for m in messages %}}{header}{{{{m.content}}}}"
        f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{header.replace('{{m.role}}', 'assistant')}{{% else %}}{last}{{% endif %}}"
    )


def chat_of(source):
    return Chat(byte_tokenizer(source, special=["<|s|>", "<|e|>", "<|doc|>"]))


def trained(chat, messages):
    return [chat.decode(sequence.targets, verbatim=True) for sequence in chat.sequences(messages)]


def test_a_token_that_ends_the_document_is_not_the_stop_of_a_turn():
    chat = chat_of(template(last="<|doc|>"))
    assert trained(chat, CHAT) == ["1<|e|>2<|e|>"]
    assert chat.decode(chat.bridge(CHAT[:2], ASKED).tokens, verbatim=True) == "<|s|>user:One?<|e|><|s|>assistant:"


def test_the_start_of_the_next_header_is_not_the_history_form_of_a_stop():
    chat = chat_of(template(end="", last="{{eos_token if messages[-1].role == 'assistant'}}"))
    assert chat.stop_tokens == {chat.eos_token_id}
    assert trained(chat, CHAT) == ["1<eos>", "2<eos>"]
    with pytest.raises(InputError, match="does not close"):
        chat.bridge(CHAT[:2], ASKED)


def test_no_role_marker_can_be_typed_even_if_it_is_not_special():
    markers = [f"<|{role}|>" for role in ("user", "assistant", "system", "tool")]
    tokenizer = byte_tokenizer(template("<|{{m.role}}|>", end="{{eos_token}}"), plain=markers)
    tokens = Chat(tokenizer).prompt([{"role": "user", "content": "".join(markers)}]).tokens.tolist()
    assert [token for token in tokenizer.convert_ids_to_tokens(tokens) if token in markers] == markers[:2]


def test_an_argument_may_be_an_element_named_after_its_key():
    chat = chat_of(template(call=TAGGED_CALL))
    properties = {"html": {"type": "string"}, "zip": {"type": "string"}, "n": {"type": "integer"}}
    tools = [{"type": "function", "function": {"name": "show", "parameters": {"properties": properties}}}]
    arguments = {"html": "<b>a</b><i>b</i>", "zip": "10115", "n": 2}
    calls = [{"type": "function", "function": {"name": "show", "arguments": given}} for given in (arguments, {})]
    turn = {"role": "assistant", "content": "Look.", "tool_calls": calls}
    (sequence,) = chat.sequences([*ASKED, turn], tools=tools)
    assert chat.parse(sequence.targets, tools=tools) == turn
    for end in range(len(sequence.targets)):
        assert chat.parse(sequence.targets[:end], tools=tools).get("tool_calls", []) in ([], calls[:1], calls)


def test_a_reasoning_block_in_the_middle_of_an_answer_is_no_attempt_at_a_call():
    tokenizer, text = tokenizer_for("qwen3"), "First <think>a</think> then."
    assert Chat(tokenizer).parse(tokenizer.encode(text)) == {"role": "assistant", "content": text}


@pytest.mark.parametrize("depth", [700, 100_000])
def test_arguments_that_nest_too_deeply_inside_a_string_are_refused(depth):
    call = {"function": {"name": "f", "arguments": '{"a":' + "[" * depth + "]" * depth + "}"}}
    with pytest.raises(InputError, match=r"Message 1: .* nested too deeply"):
        chat_of(template()).sequences([*ASKED, {"role": "assistant", "tool_calls": [call]}])


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3"])
def test_apply_chat_template_keeps_text_parts_under_a_template_for_strings(name):
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in CHAT]
    rendered = [burnish.apply_chat_template({"messages": messages}, tokenizer_for(name)) for messages in (parts, CHAT)]
    assert rendered[0] == rendered[1]


def test_a_template_is_compiled_with_transformers_own_filters_and_tags():
    """`Template` compiles with a private function of transformers, and runs Jinja's generated code itself."""
    source = "{% generation %}{{ messages | tojson }}{% endgeneration %}{{ strftime_now('%Y') }}{{ range(2) | list }}"
    messages, tokenizer = [{"role": "user", "content": "é<"}], byte_tokenizer(source)
    rendered = Template({"default": source}, {}).render(messages, None, False, {})
    assert rendered == tokenizer.apply_chat_template(messages, tokenize=False)
