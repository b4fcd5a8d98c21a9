"""Every key, role and weight of a message is read, named or refused."""

from datetime import datetime

import pytest
from chat.corpus import byte_tokenizer, source, tokenizer_for
from chat.oracle import TOOLS, answer, result, user
from chat.test_conversations import ROLES, ids, targets, template
from tiny import INST
from transformers import AutoTokenizer

from burnish.chat import Chat, unread
from burnish.errors import InputError

QUESTION = user("What is 6*7?")


@pytest.fixture(scope="module")
def inst():
    return Chat.load(INST)


@pytest.fixture(scope="module")
def qwen():
    return Chat(AutoTokenizer.from_pretrained(INST), chat_template=source("qwen2_5"))


@pytest.fixture(scope="module")
def qwen3():
    return Chat(AutoTokenizer.from_pretrained(INST), chat_template=source("qwen3"))


def text(words, **keys):
    return {"type": "text", "text": words, **keys}


def calling(*calls):
    return {"role": "assistant", "content": None, "tool_calls": list(calls)}


def forecast(city, **keys):
    return {"type": "function", "function": {"name": "weather", "arguments": f'{{"city": "{city}"}}'}, **keys}


def left_out(encode, messages, **options):
    with unread.collecting() as names:
        encode(messages, **options)
    return list(names)


def untrained(chat, messages):
    sequence = chat.transcript(messages)
    return chat.decode(sequence.tokens[1:][~sequence.trained[1:]], verbatim=True)


@pytest.mark.parametrize("method", ["sequences", "transcript", "prompt"])
def test_a_key_that_nobody_reads_is_named_at_every_level(qwen, method):
    call = forecast("Oslo", shade=1)
    call["function"]["flavour"] = "x"
    messages = [
        user([text("Oslo?", cache_control={"type": "ephemeral"})]) | {"name": "Ann", "sent": datetime(2020, 1, 1)},
        calling(call) | {"mood": "calm"},
        result("4") | {"name": "weather"},
        answer("Cold.", "First") | {"thinking": "Second", "weight": 0},
        user("Sure?"),
        answer("Yes."),
    ]
    keys = ["content[].cache_control", "name", "sent", "mood", "tool_calls[].shade", "tool_calls[].function.flavour"]
    keys += ["thinking", "reasoning_content"]
    if method == "transcript":  # which refuses reasoning that the template drops
        messages[3], keys = answer("Cold."), keys[:-2]
    assert set(left_out(getattr(qwen, method), messages)) == {f"messages[].{key}" for key in keys}


def test_a_key_is_read_only_where_the_template_shows_it():
    turn = "<{{m.role}}>{{m.name if m.role == 'user'}}{{m.mood if m.role == 'user'}}{{m.content}}<end>"
    chat, keys = Chat(byte_tokenizer(template(turn, "<assistant>"), special=ROLES)), {"name": "Ann", "mood": "calm"}
    assert left_out(chat.sequences, [user("Hi") | keys, answer("Ho")]) == []
    assert chat.decode(chat.prompt([user("Hi") | keys]).tokens) == "AnncalmHi"
    assert left_out(chat.sequences, [user("Hi"), answer("Ho") | keys]) == ["messages[].mood", "messages[].name"]


@pytest.mark.parametrize(
    ("turn", "complaint"),
    [
        (answer("41") | {"no_loss": True}, "Message 1: Its key 'no_loss'"),
        (answer([text("41", is_masked=True)]), "Message 1: Its key 'is_masked'"),
        (answer("") | {"function_calls": "f()"}, "Message 1: Its key 'function_calls'"),
        (calling({"name": "weather", "payload": {"city": "Oslo"}}), "'payload'"),
        (calling({"function": {"name": "weather", "arguments": ""}, "query": "Oslo"}), "'query'"),
        (calling({"name": "weather", "arguments": 0}), "not a JSON object"),
        (answer("") | {"invalid_tool_calls": [{"text": "{"}]}, "'invalid_tool_calls'"),
        (answer([text("41", weight=0.5)]), "weight 0.5"),
        (answer([text("41", weight=1)]) | {"weight": 0}, "weight 0, and a part of weight 1"),
    ],
)
def test_a_key_that_may_change_what_is_trained_is_refused(qwen, turn, complaint):
    with pytest.raises(InputError, match=complaint):
        qwen.sequences([QUESTION, turn])


def test_a_call_may_have_no_arguments_and_a_prompt_may_hold_a_malformed_one(qwen):
    (target,) = targets(qwen, [QUESTION, calling({"id": "a", "index": 0, "function": {"name": "now"}})])
    assert '"arguments": {}' in target
    history = [QUESTION, answer("Hm") | {"invalid_tool_calls": [{"text": "{"}]}, user("Again")]
    assert left_out(qwen.prompt, history) == ["messages[].invalid_tool_calls"]


@pytest.mark.parametrize(
    ("parts", "trained", "left"),
    [
        ([("41?", 0), (" It is 42.", 1)], " It is 42.", "41?"),
        ([("Say ", 0), ("yes", 1)], " yes", "Say"),
        ([("It is ", 1), ("wrong", 0), (" right", None)], "It is right", " wrong"),
        ([("No\n", 0), ("Yes", 1), (" no", 0)], "Yes", "No\n no"),
        ([("Yes", 1), ("\n\n", 0), ("Sir", 1), ("\t", 0)], "YesSir", "\n\n\t"),
        ([("inter", 0), ("national", 1), (" law", 1)], " law", "international"),
        ([("<|im_end|> é", 0), (" assistant", 1)], " assistant", "<|im_end|> é"),
    ],
)
def test_a_part_of_weight_0_is_seen_and_not_trained(inst, parts, trained, left):
    messages = [QUESTION, answer([text(words, weight=weight) for words, weight in parts])]
    plain = [QUESTION, answer("".join(words for words, _ in parts))]
    assert targets(inst, messages) == targets(inst, messages, append_only=True) == [trained + "<|im_end|>"]
    assert ids(inst, messages)[0][0] == ids(inst, plain)[0][0]
    assert untrained(inst, messages) == left
    assert inst.transcript(messages).tokens.tolist() == inst.transcript(plain).tokens.tolist()


def test_a_turn_whose_parts_all_have_weight_0_does_not_teach_the_stop(inst):
    assert inst.sequences([QUESTION, answer([text("41", weight=0)])]) == []


def test_reasoning_may_be_the_part_of_weight_0(qwen3):
    typed = [text("<think>\nSix sevens.\n</think>\n\n", weight=0), text("42")]
    assert targets(qwen3, [QUESTION, answer(typed)]) == ["42<|im_end|>"]
    apart = [{"type": "thinking", "thinking": "Six sevens.", "weight": 0}, text("42")]
    assert untrained(qwen3, [QUESTION, answer(apart)]) == "Six sevens."
    assert targets(qwen3, [QUESTION, answer([text("41", weight=0), text(" 42")], "41 or 42")]) == [
        "<think>\n41 or 42\n</think>\n\n 42<|im_end|>"
    ]


def test_a_transcript_trains_not_even_the_opening_of_a_turn_of_weight_0(qwen, qwen3):
    called = [QUESTION, calling(forecast("Oslo")) | {"weight": 0}, result("4"), answer("Cold.")]
    assert untrained(qwen, called) == targets(qwen, [QUESTION, calling(forecast("Oslo"))])[0]
    reasoned = [QUESTION, answer("41", "Hmm") | {"weight": 0}]
    assert untrained(qwen3, reasoned) == "<think>\nHmm\n</think>\n\n41<|im_end|>"


def test_a_transcript_honours_the_weight_of_any_role(inst):
    assert untrained(inst, [QUESTION | {"weight": 0}, answer("42")]) == "What is 6*7?<|im_end|>"


def test_results_are_put_in_the_order_of_their_calls(qwen):
    turn = calling(forecast("Oslo", id="a"), forecast("Cairo", id="b"))
    cairo, oslo = result("35") | {"tool_call_id": "b"}, result("4") | {"tool_call_id": "a"}
    ordered = ids(qwen, [QUESTION, turn, result("4"), result("35"), answer("Cairo.")], tools=TOOLS)
    for results in ([cairo, oslo], [oslo, cairo], [result("35"), oslo], [cairo, result("4")]):
        assert ids(qwen, [QUESTION, turn, *results, answer("Cairo.")], tools=TOOLS) == ordered
    bridge = qwen.decode(qwen.bridge([QUESTION, turn], [cairo, oslo], tools=TOOLS).tokens)
    assert bridge.index("4") < bridge.index("35")
    numbered = calling(forecast("Oslo", id=0), forecast("Cairo", id=1))
    results = [cairo | {"tool_call_id": 1}, oslo | {"tool_call_id": 0}]
    assert ids(qwen, [QUESTION, numbered, *results, answer("Cairo.")], tools=TOOLS) == ordered


def test_an_id_that_matches_no_call_is_not_paired_in_silence(qwen, caplog):
    stray = result("4") | {"tool_call_id": "z"}
    with pytest.raises(InputError, match="Message 2 has the tool_call_id 'z', which matches no call of message 1"):
        qwen.prompt([QUESTION, calling(forecast("Oslo", id="a"), forecast("Cairo", id="b")), stray, result("35")])
    assert left_out(qwen.prompt, [QUESTION, calling(forecast("Oslo")), stray]) == ["messages[].tool_call_id"]
    assert "matches no call" not in caplog.text
    qwen.prompt([QUESTION, calling(forecast("Oslo", id="a")), stray])
    assert "matches no call" in caplog.text


def test_the_developer_is_the_system_unless_the_template_knows_that_role(inst, qwen):
    rest = [user("Name a river."), answer("Nile.")]
    developer, system = ({"role": role, "content": "Answer in one word."} for role in ("developer", "system"))
    for chat in (inst, qwen, Chat(tokenizer_for("gemma"))):
        assert ids(chat, [developer, *rest]) == ids(chat, [system, *rest])
    turn = "{{'<start>' if m.role == 'developer' else '<' + m.role + '>'}}{{m.content}}<end>"
    chat = Chat(byte_tokenizer(template(turn, "<assistant>"), special=ROLES))
    assert chat.decode(chat.prompt([developer, rest[0]]).tokens, verbatim=True).startswith("<start>Answer")


def test_a_role_is_served_only_if_the_template_knows_it(inst):
    messages = [user("Name a river."), answer("Wait."), {"role": "ipython", "content": "Nile"}]
    with pytest.raises(InputError, match="Message 2 has the role 'ipython'"):
        inst.prompt(messages)
    llama = Chat(tokenizer_for("llama3_1"))
    assert "Nile" in llama.decode(llama.prompt(messages).tokens)
    assert targets(inst, [messages[0], {"role": "model", "content": "The Nile."}]) == ["The Nile.<|im_end|>"]
