"""A conversation gives the same tokens however a tool spells its messages, parts, calls, results and marks."""

import base64
import copy
import io
import itertools
import json
import random

import datasets
import pyarrow
import pytest
from pictured import noise, small_processor
from spelt import ANSWER, ASK, CALLING, CALLING_SPELT, SPELT, TOOLS, bare_calls, dumps, says, text

from burnish import Chat, InputError
from burnish.chat import unread
from burnish.data import SupervisedFormat, as_rows, encode_prompts, encode_rows
from burnish.data.schema.conversations import as_messages, as_system
from burnish.data.schema.tools import as_tools

ANSWERS = SupervisedFormat(assistant_only_loss=True)
STOP = "<|im_end|>"
USER = says("user", "What is 6*7?")


def encode(source, chat, format=ANSWERS):
    rows = encode_rows(as_rows([source] if isinstance(source, dict) else source), chat, format)
    return [(one.tokens.tolist(), chat.processing_class.decode(one.targets)) for row in rows for one in row]


def trained(messages, chat, format=ANSWERS):
    return "".join(targets for _, targets in encode({"messages": messages}, chat, format))


def chat_for(name, qwen):
    return qwen("qwen3" if "thinking" in name else "qwen2_5")


@pytest.mark.parametrize("name", SPELT)
def test_each_spelling_gives_the_usual_tokens_from_a_file_and_from_arrow(qwen, tmp_path, name):
    (row, usual), chat = SPELT[name], chat_for(name, qwen)
    expected, before = encode(usual, chat), copy.deepcopy(row)
    assert expected[-1][1].endswith(ANSWER + STOP)
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert encode(tmp_path / "a.jsonl", chat) == encode(row, chat) == expected
    assert row == before
    assert encode(datasets.Dataset.from_list([{key: as_stored(value) for key, value in row.items()}]), chat) == expected


def as_stored(value):
    """Arrow has no type for a column that mixes strings with lists, so such a column is stored as JSON."""
    try:
        pyarrow.array([value])
    except pyarrow.ArrowException:
        return json.dumps(value)
    return value


@pytest.mark.parametrize("name", ["Anthropic", "Bedrock", "Gemini", "LangChain"])
def test_parquet_adds_no_nulls_to_arguments_or_results(qwen, tmp_path, name):
    datasets.Dataset(pyarrow.Table.from_pylist([CALLING_SPELT[name]])).to_parquet(tmp_path / "a.parquet")
    assert encode(tmp_path / "a.parquet", qwen("qwen2_5")) == encode(CALLING, qwen("qwen2_5"))


def test_the_hosted_services_files_train_the_answer_after_the_system_text(inst):
    system, turns = [{"text": "Answer in one word."}], [[{"text": "Name a river."}], [{"text": "Nile."}]]
    bedrock = {"schemaVersion": "bedrock-conversation-2024", "system": system}
    bedrock["messages"] = [says("user", turns[0]), says("assistant", turns[1])]
    gemini = {"systemInstruction": {"role": "system", "parts": system}}
    gemini["contents"] = [{"role": "user", "parts": turns[0]}, {"role": "model", "parts": turns[1]}]
    [(tokens, targets)] = encode(bedrock, inst)
    assert inst.processing_class.decode(tokens).startswith("<|im_start|>system\nAnswer in one word.<|im_end|>")
    assert targets == "Nile." + STOP
    assert encode(gemini, inst) == [(tokens, targets)]


@pytest.mark.parametrize("key", ["args", "input", "parameters", "Arguments"])
def test_a_call_keeps_its_arguments(qwen, key):
    call = {"name": "forecast", key: {"city": "Oslo"}, "id": "a", "type": "tool_call"}
    [(_, targets)] = encode(
        {"messages": [USER, says("assistant", "", tool_calls=[call])], "tools": TOOLS}, qwen("qwen2_5")
    )
    assert targets == '<tool_call>\n{"name": "forecast", "arguments": {"city": "Oslo"}}\n</tool_call>' + STOP


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("loss", False, True),
        ("train", "false", "True"),
        ("training", 0, 1),
        ("Weight", "0", "1.0"),
        ("lossMask", 0, None),
        ("loss_scale", 0.0, 1.0),
        ("masked", True, False),
        ("masked", "true", "0"),
        ("prefix", True, False),
    ],
)
def test_a_mark_leaves_out_a_turn_or_a_part(inst, key, off, on):
    first, second = says("assistant", "41", **{key: off}), says("assistant", "42", **{key: on})
    assert trained([USER, first, says("user", "Check that."), second], inst) == "42" + STOP
    parts = [text("41?", **{key: off}), text(" It is 42.", **{key: on})]
    assert trained([USER, says("assistant", parts)], inst) == " It is 42." + STOP


def test_a_mark_on_a_pair_is_its_answers(inst):
    pairs = [{"input": "6*7?", "output": "41", "output_with_loss": False}, {"input": "Check.", "output": "42"}]
    assert trained(pairs, inst) == "42" + STOP


@pytest.mark.parametrize("mark", [{"masked": True}, {"train": False}])
def test_a_mark_on_a_users_turn_leaves_it_out_of_a_whole_transcript(inst, mark):
    messages = [says("system", "Be brief.", **mark), USER | mark, says("assistant", "42")]
    whole = trained(messages, inst, SupervisedFormat())
    assert "42" in whole
    assert "brief" not in whole
    assert "6*7" not in whole
    assert trained(messages, inst) == "42" + STOP


def test_a_masked_result_is_left_out_of_a_whole_transcript(qwen):
    turns = [says("tool_call", dumps(bare_calls()[0])), says("ipython", "Frost.", masked=True), says("assistant", "4")]
    whole = trained([USER, *turns], qwen("qwen2_5"), SupervisedFormat())
    assert "Oslo" in whole
    assert "Frost" not in whole


def test_a_prefix_is_continued_in_a_prompt(inst):
    rows = [{"prompt": [USER, says("assistant", "Step 1:", **mark)]} for mark in ({}, {"prefix": True})]
    plain, marked = (prompt.tokens.tolist() for prompt in encode_prompts(as_rows(rows), inst))
    assert marked == plain
    assert inst.processing_class.decode(marked).endswith("Step 1:")


def spans(*given):
    return [{"begin_offset": begin, "end_offset": end, "train": train} for begin, end, train in given]


@pytest.mark.parametrize("detail", [spans((0, 8, False), (9, 18, True), (19, 30, False)), spans((9, 18, True))])
def test_offsets_include_their_end_and_leave_out_the_rest(inst, detail):
    answer = {"from": "assistant", "value": "I'm doing very well, thank you!", "train_detail": detail}
    assert trained([USER, answer], inst).removesuffix(STOP) == " very well"


def test_marks_hold_when_items_become_one_turn(qwen):
    chat, call = qwen("qwen2_5"), dumps(bare_calls()[0])
    ending = [says("tool_response", "4"), says("assistant", "4.")]
    written = f"<tool_call>\n{call}\n</tool_call>{STOP}"
    unsaid = trained([USER, says("assistant", "Hm.", loss=False), says("tool_call", call), *ending], chat)
    assert unsaid.lstrip() == f"{written}4.{STOP}"
    assert trained([USER, says("tool_call", call, loss=False), says("tool_call", call), *ending], chat) == "4." + STOP
    marked = says("assistant", None, tool_calls=[bare_calls()[0] | {"train": False}])
    assert trained([USER, marked, *ending], chat) == "4." + STOP


@pytest.mark.parametrize(
    "part",
    [
        {"functionCall": {"name": "now"}, "thoughtSignature": "x"},
        {"type": "tool_use", "id": "a", "name": "now", "input": {}, "cache_control": {"type": "ephemeral"}},
    ],
)
def test_a_services_own_key_is_not_taken_for_missing_arguments(qwen, part):
    assert '{"name": "now", "arguments": {}}' in trained([USER, says("assistant", [part])], qwen("qwen2_5"))


def test_results_come_before_what_the_user_adds():
    result = {"type": "tool_result", "tool_use_id": "a", "content": "4"}
    read = as_messages([says("user", [text("Thanks."), result])], "messages")
    assert read == [says("tool", "4", tool_call_id="a"), says("user", "Thanks.")]


@pytest.mark.parametrize("records", [[{"title": "Oslo", "text": "Cold."}], ["a", "b"], {"type": "image", "size": 2}, 4])
def test_data_that_a_tool_returned_is_written_whole(records):
    assert as_messages([says("tool", records)], "messages") == [says("tool", json.dumps(records))]


def test_each_spelling_of_an_image_shows_the_same_one(tmp_path):
    chat, image, path = Chat(small_processor()), noise(0), str(tmp_path / "a.png")
    image.save(path)
    image.save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    parts = [
        {"type": "image", "image": image},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        {"image": {"format": "png", "source": {"bytes": data}}},
        {"image": {"format": "png", "source": {"bytes": file.getvalue()}}},
        {"inlineData": {"mimeType": "image/png", "data": data}},
        {"fileData": {"fileUri": path}},
        {"type": "input_image", "image_url": f"data:image/png;base64,{data}", "detail": "auto"},
        {"type": "image", "source_type": "base64", "data": data, "mime_type": "image/png"},
        {"type": "image", "content": path},
        {"image": path},
    ]
    prompts = encode_prompts(as_rows([{"prompt": [says("user", [part, text(ASK)])]} for part in parts]), chat)
    shown = [(item.tokens.tolist(), [media.key for media in item.media]) for item in prompts]
    assert len(shown[0][1]) == 1
    assert shown == [shown[0]] * len(parts)


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        (["Hi.", "Hello."], "has no role: it is a str, which does not say who speaks. Write"),
        ([["Hi.", "Hello."]], "has no role: it is a list"),
        ([{"speaker": "Ada", "text": "Hi."}], "is from 'ada'"),
        ([says("assistant", "a", loss_scale=2.0)], "has loss_scale 2.0"),
        ([says("assistant", [text("a", weight=0.5)])], "has weight 0.5"),
        ([says("assistant", "a", train="maybe")], "has train 'maybe'"),
        ([says("assistant", "a", train=True, masked=True)], "'train' and 'masked', which disagree"),
        ([says("assistant", "a", tool_calls=[bare_calls()[0] | {"loss": 0}])], "mark differs"),
        ([says("assistant", "a"), says("tool_call", dumps(bare_calls()), loss=False)], "marks disagree"),
        ([says("assistant", "abc", train_detail=spans((0, 1, True), (1, 2, False)))], "overlaps"),
        ([says("assistant", "abc", train_detail=spans((3, 5, True)))], "not in its text"),
        ([says("assistant", "abc", train_detail=[{"begin_offset": 0}])], "not a list of"),
        ([says("assistant", "a", eot=False)], "has eot false"),
        ([says("user", [{"inlineData": {"mimeType": "audio/wav", "data": "AA"}}])], "type 'audio/wav'"),
        ([says("user", [{"document": {"format": "pdf", "source": {"bytes": "AA"}}}])], "has a document"),
        ([says("user", [{"guardContent": {}}])], "the keys .'guardContent'."),
        ([{"instruction": "a", "input": "b", "output": "c"}], "has 'input' beside"),
        ([{"input": "", "output": "c"}], "empty question"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(messages, complaint):
    with pytest.raises(InputError, match=complaint):
        as_messages(messages, "messages")


@pytest.mark.parametrize("system", ['{"text": "a"}', '[{"text": "a", "answer": "b"}]', "[{broken", '{"parts": []}'])
def test_a_system_prompt_that_only_looks_like_blocks_stays_text(system):
    assert as_system(system, "system") == system


def test_a_system_prompt_holds_only_text():
    with pytest.raises(InputError, match="'system' must be a string, or blocks of text"):
        as_system([{"type": "image", "image": "a.png"}], "system")


def test_openais_and_bare_schemas_stay_as_they_are():
    tools = [{"function": {"parameters": {"type": "OBJECT"}, "name": "f", "strict": None}}, {"name": "g"}]
    assert json.dumps(as_tools(json.dumps(tools), "tools")) == json.dumps(tools)


@pytest.mark.parametrize("name", SPELT)
def test_nothing_but_metadata_and_settings_is_left_out_of_a_known_spelling(qwen, name):
    left_out = encode_rows(as_rows([SPELT[name][0]]), chat_for(name, qwen), ANSWERS).report.left_out
    named = {path.rpartition(".")[2] for path in left_out if not unread.is_metadata(path)}
    assert named <= {"cache_control", "cachePoint", "toolChoice", "functionCallingConfig", "redacted_thinking", "call"}


def test_a_value_of_any_type_in_any_place_is_read_or_refused():
    values = [None, "", "a", "{}", "[[]]", 0, 2.5, True, [], ["a"], [None], [[]], {}, {"a": 1}, [{}], {"type": []}]
    outcomes = set()
    for row, _ in SPELT.values():
        row = json.loads(json.dumps(row))
        for column, held in row.items():
            read = as_tools if "tool" in column else as_system if "system" in column else as_messages
            for item, value in itertools.product(objects(held), values):
                for key, kept in list(item.items()):
                    item[key] = value
                    try:
                        with unread.collecting():
                            read(held, column)
                        outcomes.add("read")
                    except InputError:
                        outcomes.add("refused")
                    item[key] = kept
    assert outcomes == {"read", "refused"}


def objects(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects(item)


@pytest.mark.parametrize("name", SPELT)
def test_an_unknown_key_at_any_level_is_shown_named_or_refused(qwen, name):
    chat, generator = chat_for(name, qwen), random.Random(name)
    given = json.dumps(SPELT[name][0])  # so that no object is in two places
    for place in range(1, len(list(objects(json.loads(given))))):
        row, key = json.loads(given), "".join(generator.choices("bcdfghjkmnpqvwxz", k=8))
        list(objects(row))[place][key] = generator.choice(["a", 7, False, ["a"], {"a": 1}])
        try:
            rows = encode_rows(as_rows([row]), chat, ANSWERS)
        except InputError as error:
            assert key in str(error)
            continue
        shown = "".join(chat.processing_class.decode(sequence.tokens) for sequence in rows[0])
        holders = [holder for holder, held in left_whole(row) if key in json.dumps(held)]
        named = [path.rpartition(".")[2] for path in rows.report.left_out]
        assert key in shown or key in named or set(holders) & set(named), json.dumps(row)


def left_whole(row):
    """An object that is named as left out stands for all that it holds."""
    return [(key, value) for item in objects(row) for key, value in item.items() if isinstance(value, dict)]


@pytest.mark.parametrize("name", [name for name in SPELT if "tuples" not in name and "for each" not in name])
def test_an_unknown_mark_on_a_message_is_refused(qwen, name):
    row = copy.deepcopy(SPELT[name][0])
    next(value for key, value in row.items() if key.startswith(("mess", "con")))[-1]["skipGradient"] = True
    with pytest.raises(InputError, match="skipGradient"):
        encode(row, chat_for(name, qwen))
