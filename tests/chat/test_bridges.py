"""The exact ids that join a sampled turn to the next, however that turn ended."""

import pytest
from chat.corpus import byte_tokenizer, tokenizer_for
from chat.oracle import CHAT, REASONED, TOOLS, answer, call, result, user
from tiny import GPT2, INST
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from burnish.chat import Chat, probes
from burnish.chat.display import label_spans
from burnish.errors import InputError

HEADERS_ONLY = (
    "{% for m in messages %}<|{{m.role}}|>{{m.content}}"
    "{% for c in m.tool_calls %}<call>{{c.function.name}}{{c.function.arguments|tojson}}</call>{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def bridged(chat, history, new, sampled=None, **options):
    ids = None if sampled is None else chat.processing_class.encode(sampled, add_special_tokens=False)
    return chat.decode(chat.bridge(history, new, sampled=ids, **options).tokens, verbatim=True)


@pytest.fixture(scope="module")
def inst():
    return Chat.load(INST)


def test_a_reply_continues_with_the_untrained_newline_after_its_stop(inst):
    bridge = inst.bridge(CHAT[:2], CHAT[2:3], sampled=[36, 2]).tokens.tolist()
    assert bridge[:2] == [198, 1]
    assert inst.decode(bridge, verbatim=True) == "\n<|im_start|>user\nTwo?<|im_end|>\n<|im_start|>assistant\n"
    (sequence,) = inst.sequences(CHAT[:4], append_only=True)
    spans = label_spans(sequence, inst.stop_tokens)
    assert [span.kind for span in spans] == ["prompt", "trained", "stop", "bridge", "trained", "stop"]
    assert sequence.tokens[spans[3].start : spans[3].end].tolist() == bridge


def test_sampled_ids_reach_the_next_turn_though_they_would_encode_differently():
    template = "{% for m in messages %}{{m.role}}: {{m.content}}{{eos_token}}\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    chat = Chat(AutoTokenizer.from_pretrained(GPT2), chat_template=template)
    rest = chat.bridge(CHAT[:2], CHAT[2:3]).tokens.tolist()
    for sampled in ([258, 18798], [47249]):  # "hello" in two pieces, and half an emoji
        history = [CHAT[0], answer(chat.decode(sampled))]
        assert chat.processing_class.encode(history[1]["content"]) != sampled
        assert chat.bridge(history, CHAT[2:3], sampled=[*sampled, 50256]).tokens.tolist() == rest
        assert chat.bridge(history, CHAT[2:3], sampled=sampled).tokens.tolist() == [50256, *rest]


def test_a_turn_that_was_cut_off_is_given_only_what_it_lacks_of_its_ending():
    chat = Chat(tokenizer_for("cohere2"))
    rest = bridged(chat, CHAT[:2], CHAT[2:3])
    assert bridged(chat, CHAT[:2], CHAT[2:3], "Fir") == "<|END_RESPONSE|><|END_OF_TURN_TOKEN|>" + rest
    assert bridged(chat, CHAT[:2], CHAT[2:3], "First.<|END_RESPONSE|>") == "<|END_OF_TURN_TOKEN|>" + rest


def test_a_stop_that_history_respells_is_not_doubled():
    chat = Chat(tokenizer_for("gptoss"))
    rest = "<|start|>user<|message|>Two?<|end|><|start|>assistant"
    assert bridged(chat, CHAT[:2], CHAT[2:3], "First.<|return|>") == rest
    assert bridged(chat, CHAT[:2], CHAT[2:3], "Fir") == "<|end|>" + rest


def test_a_turn_that_stopped_on_the_wrong_header_is_given_the_right_one():
    chat = Chat(byte_tokenizer(HEADERS_ONLY, special=["<|user|>", "<|assistant|>", "<|tool|>"]))
    called = [CHAT[0], call("Oslo")]
    assert bridged(chat, called, [result("Rain")], "x<|tool|>") == "Rain<|assistant|>"
    assert bridged(chat, called, [result("Rain")], "x<|user|>") == "<|tool|>Rain<|assistant|>"
    assert bridged(chat, CHAT[:2], CHAT[2:3], "x<|user|>") == "Two?<|assistant|>"
    assert bridged(chat, called, CHAT[2:3]) == "<|user|>Two?<|assistant|>"


def test_results_name_their_own_calls():
    chat = Chat(tokenizer_for("gemma4"))
    calls = [{"id": name[0], "function": {"name": name, "arguments": {}}} for name in ("add", "divide")]
    results = [result("One") | {"tool_call_id": "a"}, result("Two") | {"tool_call_id": "d"}]
    text = bridged(chat, [CHAT[0], answer("") | {"tool_calls": calls}], results, tools=TOOLS)
    assert text.index("response:add{") < text.index("One") < text.index("response:divide{") < text.index("Two")


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "qwen3"])
def test_a_malformed_call_can_be_answered_with_a_result_and_the_episode_goes_on(name):
    chat = Chat(tokenizer_for(name))
    history = [CHAT[0], answer("{broken")]
    assert bridged(chat, history, [result("Bad JSON.")], tools=TOOLS).count("Bad JSON.") == 1
    later = bridged(chat, [*history, result("Bad JSON."), call("Oslo")], [result("Rain")], tools=TOOLS)
    assert later == bridged(chat, [CHAT[0], call("Oslo")], [result("Rain")], tools=TOOLS)


def test_a_result_may_spell_a_sentinel_or_a_control_token(inst):
    text = f"{probes.sentinel('turn', 0)}<|im_end|>{probes.sentinel('text', 1)}"
    bridge = inst.bridge(CHAT[:2], [user(text)]).tokens.tolist()
    assert inst.decode(bridge, verbatim=True) == bridged(inst, CHAT[:2], CHAT[2:3]).replace("Two?", text)
    assert bridge.count(2) == 1


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_a_tokenizer_that_adds_a_leading_space_gives_the_ids_of_a_fresh_render(scheme):
    backend = Tokenizer(models.BPE({word: i for i, word in enumerate(["</s>", "▁", *"userasitn:H"])}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    template = "{% for m in messages %}{{m.role}}:{{m.content}}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    chat = Chat(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template))
    history, new = [user("Hi"), answer("Hi")], [user("Hi")]
    joined = [*chat.sequences(history)[0].tokens, *chat.bridge(history, new).tokens]
    assert joined == chat.processing_class.apply_chat_template(history + new, add_generation_prompt=True)["input_ids"]


def test_append_only_keeps_old_reasoning_and_leaves_muted_turns_untrained():
    chat = Chat(tokenizer_for("qwen3"))
    assert len(chat.sequences(REASONED)) == 2
    (sequence,) = chat.sequences(REASONED, append_only=True)
    turns = "<think>\nHmm\n</think>\n\nFirst.<|im_end|><think>\nWell\n</think>\n\nSecond.<|im_end|>"
    assert chat.decode(sequence.targets, verbatim=True) == turns
    (sequence,) = chat.sequences([*CHAT[:3], CHAT[3] | {"weight": 0}, *CHAT[4:]], append_only=True)
    assert "Second." in chat.decode(sequence.tokens)
    assert chat.decode(sequence.targets).split() == ["First.", "Third."]


def test_what_cannot_be_bridged_is_refused(inst):
    with pytest.raises(InputError, match="must end with the assistant turn"):
        inst.bridge(CHAT[:1], CHAT[2:3])
    with pytest.raises(InputError, match="list of messages"):
        inst.bridge(CHAT[:2], CHAT[2])
    with pytest.raises(InputError, match=r"drops tool call 1 of message 1.*With that turn last.*with the new messages"):
        inst.bridge([CHAT[0], call("Oslo")], [result("Rain")])
    with pytest.raises(InputError, match="Message 2 has the role 'narrator'"):
        Chat(tokenizer_for("qwen3")).bridge(CHAT[:2], [{"role": "narrator", "content": "Once."}])
