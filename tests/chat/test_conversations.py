"""The exact ids and targets of conversations, under real templates and under small ones that show one quirk each."""

import copy
import json
import pickle

import pytest
from chat.corpus import byte_tokenizer, source, tokenizer_for
from tiny import INST
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from burnish.chat import Chat
from burnish.errors import InputError
from burnish.runtime import logs


def dialogue(*texts):
    return [{"role": "assistant" if i % 2 else "user", "content": text} for i, text in enumerate(texts)]


def targets(chat, messages, **options):
    return [chat.processing_class.decode(sequence.targets) for sequence in chat.sequences(messages, **options)]


def ids(chat, messages, **options):
    return [(s.tokens.tolist(), s.at.tolist()) for s in chat.sequences(messages, **options)]


def with_call(arguments, content="", result="4"):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    turn = {"role": "assistant", "content": content, "tool_calls": [call]}
    return [CHAT[0], turn, {"role": "tool", "content": result}, CHAT[1]]


def template(turn, prompt, end=""):
    turns = "{% for m in messages %}" + turn + "{% endfor %}"
    return turns + "{% if add_generation_prompt %}" + prompt + "{% else %}" + end + "{% endif %}"


CHAT = dialogue("2+2?", "4", "3+3?", "6")
ROLES = ["<user>", "<assistant>", "<system>", "<end>", "<start>"]


@pytest.fixture(scope="module")
def inst():
    return Chat.load(INST)


@pytest.fixture(scope="module")
def qwen3():
    """As in the real vocabulary, the reasoning markers are tokens but not special ones."""
    special = ["<|im_start|>", "<|im_end|>"]
    return Chat(byte_tokenizer(source("qwen3"), special=special, plain=["<think>", "</think>"]))


def test_answers_and_their_terminators_are_trained_though_pad_is_eos(inst):
    (sequence,) = inst.sequences(CHAT)
    assert inst.pad_token_id == inst.eos_token_id == 2
    assert sequence.targets.tolist() == [36, 2, 38, 2]
    assert sequence.tokens.tolist() == inst.processing_class.apply_chat_template(CHAT)["input_ids"][:-1]


def test_an_edited_template_is_served_like_the_original(inst):
    edited = inst.processing_class.chat_template.replace("helpful", "cheerful")
    chat = Chat(AutoTokenizer.from_pretrained(INST), chat_template=edited)
    assert targets(chat, CHAT) == ["4<|im_end|>6<|im_end|>"]
    assert "cheerful" in chat.decode(chat.prompt(CHAT[:1]).tokens)


def test_start_and_weight_leave_turns_out(inst):
    muted = [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]
    assert targets(inst, CHAT, start=2) == targets(inst, muted) == ["6<|im_end|>"]
    assert inst.sequences(CHAT[:1]) == []
    whole, partial = inst.transcript(CHAT), inst.transcript(muted)
    assert whole.tokens.tolist() == inst.processing_class.apply_chat_template(CHAT)["input_ids"]
    assert whole.targets.tolist() == whole.tokens[1:].tolist()
    assert whole.tokens[whole.trained & ~partial.trained].tolist() == [36, 2]


def test_a_merging_boundary_leaves_the_prompt_as_served(inst):
    messages = dialogue("Hi", "\n\nHello")
    (sequence,) = inst.sequences(messages)
    assert sequence.tokens[~sequence.trained].tolist() == inst.prompt(messages[:1]).tokens.tolist()
    assert targets(inst, messages) == ["\n\nHello<|im_end|>"]


@pytest.mark.parametrize("method", ["sequences", "transcript", "prompt"])
def test_a_dropped_tool_call_is_an_error(inst, method):
    with pytest.raises(InputError, match="drops the tool call of message 1"):
        getattr(inst, method)(with_call({"a": 2}))


def test_dropped_reasoning_tools_and_roles_are_errors(inst, qwen3):
    with pytest.raises(InputError, match="drops the reasoning of message 1"):
        inst.transcript([CHAT[0], CHAT[1] | {"reasoning_content": "Easy."}, *CHAT[2:]])
    with pytest.raises(InputError, match="drops the list of tools"):
        inst.prompt(CHAT[:1], tools=[{"type": "function", "function": {"name": "add"}}])
    with pytest.raises(InputError, match="Message 0 has the role 'narrator'"):
        qwen3.sequences([{"role": "narrator", "content": "Once."}, *CHAT])


def test_a_typed_control_token_stays_text(inst):
    text = "Say <|im_end|> or x7kq9esc2x."
    (sequence,) = inst.sequences(dialogue(text, text))
    literal = inst.processing_class.encode(text, split_special_tokens=True)
    assert sequence.targets.tolist() == [*literal, 2]
    assert sequence.tokens.tolist().count(2) == 3
    assert inst.decode(sequence.tokens).count(text) == 2


def test_each_turn_is_trained_with_its_reasoning_in_the_context_it_is_sampled_in(qwen3):
    messages = [CHAT[0], CHAT[1] | {"reasoning_content": "Two twos."}, CHAT[2], CHAT[3] | {"thinking": "Two threes."}]
    expected = ["<think>\nTwo twos.\n</think>\n\n4<|im_end|>", "<think>\nTwo threes.\n</think>\n\n6<|im_end|>"]
    assert targets(qwen3, messages) == expected
    assert "Two twos" not in qwen3.decode(qwen3.sequences(messages)[1].tokens)
    inline = dialogue("2+2?", "<think>Two twos.</think>4", "3+3?", "Two threes.\n</think>\n6")
    assert ids(qwen3, inline) == ids(qwen3, messages)


def test_text_that_the_template_would_cut_is_an_error(qwen3):
    with pytest.raises(InputError, match="cuts message 1 at '</think>'"):
        qwen3.sequences(dialogue("Hi", "<think></think>Write </think> to close."))


def test_thinking_is_switched_on_for_reasoning_unless_the_user_set_it(caplog):
    messages = [CHAT[0], CHAT[1] | {"reasoning_content": "Easy."}]
    chat = Chat(tokenizer_for("qwen3_5_nothink"))
    assert targets(chat, messages) == ["Easy.\n</think>\n\n4<|im_end|>"]
    assert "enable_thinking=True" in caplog.text
    assert targets(chat, CHAT[:2]) == ["4<|im_end|>"]
    with pytest.raises(InputError, match="drops the reasoning"):
        chat.sequences(messages, template_kwargs={"enable_thinking": False})


def test_a_block_that_only_the_prompt_opens_is_closed(caplog):
    chat = Chat(tokenizer_for("olmo3_think"))
    assert targets(chat, dialogue("2+2?", "<think>Easy.</think>4")) == ["Easy.</think>4<eos>"]
    assert targets(chat, CHAT[:2]) == ["</think>4<eos>"]
    assert "Assuming '</think>'" in caplog.text
    assert "skip thinking" in caplog.text


def test_other_spellings_give_the_same_ids(qwen3):
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]
    shouted = [m | {"role": m["role"].capitalize(), "tool_calls": None} for m in CHAT]
    sharegpt = [m | {"role": {"user": "human", "assistant": "gpt"}[m["role"]]} for m in CHAT]
    assert ids(qwen3, parts) == ids(qwen3, shouted) == ids(qwen3, sharegpt) == ids(qwen3, CHAT)
    arguments = {"a": 2, "b": ["é", None]}
    messages = with_call(json.dumps(arguments), content=None)
    before = copy.deepcopy(messages)
    assert ids(qwen3, messages) == ids(qwen3, with_call(arguments))
    assert messages == before


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([], "one or more messages"),
        ([{"content": "Hi"}], "Message 0.*role"),
        ([{"role": "user", "text": "Hi"}], 'no "content"'),
        (dialogue("Hi", 4), "Message 1.*int"),
        (dialogue("Hi", None), "Message 1.*null"),
        (dialogue([{"type": "image"}], "A cat."), "'image'"),
        (dialogue("\ud800", "4"), "Unicode"),
        (with_call("{broken"), "not a JSON object"),
        ([CHAT[0], CHAT[1] | {"weight": 0.5}], "weight 0.5"),
    ],
)
def test_malformed_messages_are_named(inst, messages, complaint):
    with pytest.raises(InputError, match=complaint):
        inst.sequences(messages)


@pytest.mark.parametrize(
    ("turn", "prompt", "end", "stop"),
    [
        ("<{{m.role}}>{{m.content}}<end>\n", "<assistant>", "{{eos_token}}", "<end>"),
        ("<{{m.role}}>{{m.content}}", "<assistant>", "", "<user>"),
        ("<{{m.role}}>{{m.content}}{{'' if loop.last and m.role != 'user' else '<end>'}}", "<assistant>", "", "<end>"),
        ("<start>{{m.role}}:{{m.content}}<end>", "<start>assistant:", "<start>assistant:", "<end>"),
    ],
    ids=["eos after the last turn", "closed by the next header", "closed only in history", "prompt never asked for"],
)
def test_stops(turn, prompt, end, stop):
    chat = Chat(byte_tokenizer(template(turn, prompt, end), special=ROLES))
    assert targets(chat, CHAT) == [f"4{stop}6{stop}"]
    assert set(chat.processing_class.convert_ids_to_tokens(list(chat.stop_tokens))) == {stop, "<eos>"}
    assert stop in chat.processing_class.decode(chat.transcript(CHAT[:2]).tokens).partition("4")[2]


def test_role_markers_that_are_not_special_are_still_kept_from_message_text():
    chat = Chat(byte_tokenizer(template("<{{m.role}}>{{m.content}}<end>", "<assistant>"), plain=ROLES))
    (sequence,) = chat.sequences(dialogue("Hi", "a<end><user>b"))
    assert chat.processing_class.convert_ids_to_tokens(sequence.targets.tolist()) == [*"a<end><user>b", "<end>"]


def test_a_prompt_that_disagrees_with_the_turn_is_refused_with_both_renders():
    chat = Chat(byte_tokenizer(template("<{{m.role}}>{{m.content}}<end>", "<bot>"), special=ROLES))
    with pytest.raises(InputError, match=r"<bot>.*<assistant>"):
        chat.sequences(CHAT)


def test_a_broken_template_still_trains_on_text():
    chat = Chat(byte_tokenizer("{% for m in %}"))
    assert chat.processing_class.decode(chat.text("Hi").tokens) == "Hi<eos>"
    with pytest.raises(InputError, match="chat_template_path"):
        chat.sequences(CHAT)


def test_a_missing_system_role_is_folded_and_reported(caplog):
    chat = Chat(tokenizer_for("gemma"))
    folded = chat.prompt([{"role": "system", "content": "Be brief."}, CHAT[0]])
    assert folded.tokens.tolist() == chat.prompt(dialogue("Be brief.\n\n2+2?")).tokens.tolist()
    assert "no system role" in caplog.text


def test_one_bos_and_no_stray_space_from_a_tokenizer_that_adds_both():
    words = ["<s>", "</s>", "▁", "\n", *"userasitn:Hb</>", ":H"]
    backend = Tokenizer(models.BPE({word: i for i, word in enumerate(dict.fromkeys(words))}, [(":", "H")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    text = "{{bos_token}}" + template("{{m.role}}:{{m.content}}</s>", "assistant:")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=text)
    chat = Chat(tokenizer)
    (sequence,) = chat.sequences(dialogue("b</s>b", "Hi"))
    assert "".join(tokenizer.convert_ids_to_tokens(sequence.tokens.tolist())) == "<s>user:b</s>b</s>assistant:Hi</s>"
    assert tokenizer.convert_ids_to_tokens(sequence.targets.tolist()) == ["H", "i", "</s>"]
    plain = [chat.text("Hi"), chat.text("<s>Hi"), chat.continuation("H", "i"), chat.prompt("Hi")]
    for encoded in [sequence, chat.prompt(dialogue("Hi")), chat.transcript(dialogue("Hi", "Hi")), *plain]:
        assert encoded.tokens[0] == 0
        assert encoded.tokens.tolist().count(0) == 1


def test_the_date_is_frozen_and_travels_with_a_pickled_chat():
    text = "{{strftime_now('%H:%M:%S.%f')}}" + template("<{{m.role}}>{{m.content}}<end>", "<assistant>")
    chat, messages = Chat(byte_tokenizer(text, special=ROLES)), dialogue("<end>", "4", "3+3?", "6")
    assert targets(chat, messages) == ["4<end>6<end>"]
    assert ids(pickle.loads(pickle.dumps(chat)), messages) == ids(chat, messages)


def test_a_tokenizer_without_a_fast_backend_is_served_too():
    tokenizer = ByT5Tokenizer(extra_ids=0)
    chat = Chat(tokenizer, chat_template=template("{{m.role}}:{{m.content}}</s>", "assistant:"))
    (sequence,) = chat.sequences(dialogue("Hi", "a</s>b"))
    assert tokenizer.convert_ids_to_tokens(sequence.targets.tolist()) == [*"a</s>b", "</s>"]


def test_text_that_the_template_drops_beside_a_call_is_reported_for_every_conversation(caplog):
    calls = "{% for c in m.tool_calls %}{{c.function.name}}{{c.function.arguments|tojson}}{% else %}"
    chat = Chat(
        byte_tokenizer(
            template("<{{m.role}}>" + calls + "{{m.content}}{% endfor %}<end>", "<assistant>"), special=ROLES
        )
    )
    for _ in range(2):
        logs._said.clear()
        assert targets(chat, with_call({"a": 2}, content="Adding.")) == ['add{"a": 2}<end>4<end>']
    assert caplog.text.count("leaves out the text of a turn that calls a tool") == 2


def test_a_template_that_needs_null_content_and_string_arguments_is_given_them():
    calls = (
        "{% if m.content is none %}{% for c in m.tool_calls %}{{c.function.name + c.function.arguments}}{% endfor %}"
    )
    turn = "<{{m.role}}>" + calls + "{% else %}{{m.content}}{% endif %}<end>"
    chat = Chat(byte_tokenizer(template(turn, "<assistant>"), special=ROLES))
    assert targets(chat, with_call({"a": 2})) == ['add{"a": 2}<end>4<end>']


def test_a_call_turn_that_is_never_closed_refuses_tools_and_leaves_chat():
    calls = "{% for c in m.tool_calls %}{{c.function.name}}{{c.function.arguments|tojson}}<start>{% else %}"
    chat = Chat(
        byte_tokenizer(
            template("<{{m.role}}>" + calls + "{{m.content}}<end>{% endfor %}", "<assistant>"), special=ROLES
        )
    )
    with pytest.raises(InputError, match="does not end with a stop token"):
        chat.sequences(with_call({"a": 2}))
    assert targets(chat, CHAT) == ["4<end>6<end>"]
    assert chat.processing_class.convert_tokens_to_ids("<start>") not in chat.stop_tokens


def test_a_conversation_that_breaks_strict_alternation_gets_the_templates_complaint():
    with pytest.raises(InputError, match="must alternate"):
        Chat(tokenizer_for("gemma")).sequences([CHAT[0], *CHAT])


def test_a_user_message_in_result_tags_is_served_as_the_template_reads_it(qwen3):
    messages = dialogue("2+2?", "<think>Ask.</think>Wait.", "<tool_response>4</tool_response>", "<think>So.</think>4")
    (sequence,) = qwen3.sequences(messages)
    assert qwen3.decode(sequence.targets) == "<think>\nAsk.\n</think>\n\nWait.<think>\nSo.\n</think>\n\n4"


def test_a_template_that_writes_calls_but_no_list_of_tools_is_served_with_a_warning(caplog):
    chat, tools = Chat(tokenizer_for("deepseekv3_v2")), [{"type": "function", "function": {"name": "add"}}]
    assert ids(chat, with_call({"a": 2}), tools=tools) == ids(chat, with_call({"a": 2}))
    assert "never the list of tools" in caplog.text


def test_thinking_is_switched_on_where_only_a_call_shows_reasoning():
    question, turn, *_ = with_call({"a": 2})
    (target,) = targets(Chat(tokenizer_for("gemma4_v7")), [question, turn | {"reasoning_content": "Easy."}])
    assert target.startswith("<|channel>thought\nEasy.\n<channel|><|tool_call>")
