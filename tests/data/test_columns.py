"""Other tools' columns give the usual spelling's ids, and no column is lost without being named."""

import json
import random
import string

import pytest
from datasets import Dataset

from burnish import InputError
from burnish.data import PromptFormat, SupervisedFormat, as_rows, encode_rows
from burnish.data.formats.preferences import PreferenceFormat, UnpairedFormat
from burnish.data.schema.recognition import natural_use
from burnish.data.schema.row_schemas import Use


def say(role, content):
    return [{"role": role, "content": content}]


BRIEF, RIVER = "Answer in one word.", "Name a river."
SYSTEM, ASK, NILE, SAND = say("system", BRIEF), say("user", RIVER), say("assistant", "Nile."), say("assistant", "Sand.")
EGYPT = "We are in Egypt."
IN_EGYPT = say("user", f"{EGYPT}\n\n{RIVER}")
SFT, DPO, KTO, GRPO = SupervisedFormat(), PreferenceFormat(), UnpairedFormat(), PromptFormat()
ANSWERS_ONLY = SupervisedFormat(assistant_only_loss=True)
QA, USUAL = {"question": RIVER, "answer": "Nile."}, {"prompt": ASK, "completion": NILE}
BRIEFED, PAIR = USUAL | {"prompt": SYSTEM + ASK}, {"prompt": ASK, "chosen": NILE, "rejected": SAND}
IDS = {"input_ids": [300, 301, 302, 303, 2]}


def blocks(*messages):
    return [message | {"content": [{"text": message["content"]}]} for message in messages]


# A format, a row, and the usual spelling of the same.
SPELLINGS = {
    "ms-swift": (SFT, {"system": BRIEF, "query": RIVER, "response": "Nile."}, BRIEFED),
    "ms-swift's history": (
        SFT,
        {"query": RIVER, "response": "Nile.", "history": [[RIVER, "Sand."]]},
        USUAL | {"prompt": ASK + SAND + ASK},
    ),
    "instruction, response": (SFT, {"INSTRUCTION": RIVER, "RESPONSE": "Nile."}, USUAL),
    "problem, answer": (SFT, {"problem": RIVER, "answer": "Nile."}, USUAL),
    "problem, solution": (SFT, {"problem": RIVER, "solution": "Nile.", "level": 1}, USUAL),
    "a worked solution": (SFT, {"problem": RIVER, "answer": "N", "solution": "Nile."}, USUAL),
    "a solution that is blank": (SFT, {"problem": RIVER, "answer": "Nile.", "solution": ""}, USUAL),
    "torchtune": (SFT, {"input": RIVER, "output": "Nile."}, USUAL),
    "Vertex": (SFT, {"input_text": RIVER, "output_text": "Nile."}, USUAL),
    "OpenOrca": (SFT, {"system_prompt": BRIEF, "question": RIVER, "response": "Nile."}, BRIEFED),
    "a spreadsheet's system prompt": (SFT, {"System Prompt": BRIEF} | QA, BRIEFED),
    "prompt, response": (SFT, {"prompt": RIVER, "response": "Nile."}, USUAL),
    "messages, response": (SFT, {"messages": ASK, "response": "Nile."}, USUAL),
    "Dolly": (SFT, {"instruction": RIVER, "context": EGYPT, "response": "Nile."}, USUAL | {"prompt": IN_EGYPT}),
    "context": (SFT, {"context": EGYPT} | QA, USUAL | {"prompt": IN_EGYPT}),
    "text as the context": (SFT, {"text": EGYPT} | QA, USUAL | {"prompt": IN_EGYPT}),
    "text made from the rest": (SFT, {"text": f"{RIVER} Nile."} | QA, {"text": f"{RIVER} Nile."}),
    "text with a tidied answer": (
        SFT,
        {"text": f"{RIVER} " + "Long is the Nile. " * 4, "question": RIVER, "answer": "<<Long>> is the Nile. " * 4},
        {"text": f"{RIVER} " + "Long is the Nile. " * 4},
    ),
    "text in another case": (SFT, {"text": f"{RIVER.upper()} Nile."} | QA, {"text": f"{RIVER.upper()} Nile."}),
    "text made from the input": (
        SFT,
        {"text": f"{EGYPT * 3} Nile.", "instruction": RIVER, "input": EGYPT * 3, "output": "Nile."},
        {"text": f"{EGYPT * 3} Nile."},
    ),
    "the writer's system prompt": (ANSWERS_ONLY, {"system_prompt": EGYPT, "messages": SYSTEM + ASK + NILE}, BRIEFED),
    "text with a class": (SFT, {"text": EGYPT, "query": "rivers", "target": 4}, {"text": EGYPT}),
    "two speakers": (SFT, {"Human": RIVER, "Assistant": "Nile."}, USUAL),
    "what a map leaves": (SFT, {"context": EGYPT, "system": BRIEF} | USUAL | {"prompt": SYSTEM + IN_EGYPT}, None),
    "system beside messages": (ANSWERS_ONLY, {"system": BRIEF, "messages": ASK + NILE}, BRIEFED),
    "conversation": (ANSWERS_ONLY, {"conversation": ASK + NILE}, USUAL),
    "Bedrock": (
        ANSWERS_ONLY,
        {"schemaVersion": "bedrock-conversation-2024", "system": [{"text": BRIEF}], "messages": blocks(*ASK, *NILE)},
        BRIEFED,
    ),
    "Gemini": (
        ANSWERS_ONLY,
        {
            "systemInstruction": {"role": "system", "parts": [{"text": BRIEF}]},
            "contents": [{"role": "user", "parts": [{"text": RIVER}]}, {"role": "model", "parts": [{"text": "Nile."}]}],
        },
        BRIEFED,
    ),
    "loss_mask": (SFT, IDS | {"loss_mask": [0, 0, 0, 1, 1]}, IDS | {"labels": [-100, -100, -100, 303, 2]}),
    "position_ids": (SFT, IDS | {"position_ids": [0, 1, 2, 0, 1]}, IDS | {"seq_lengths": [3, 2]}),
    "padded positions": (
        SFT,
        IDS | {"position_ids": [1, 0, 1, 2, 3], "attention_mask": [0, 1, 1, 1, 1]},
        {"input_ids": IDS["input_ids"][1:]},
    ),
    "a pair's system": (DPO, PAIR | {"system": BRIEF}, PAIR | {"prompt": SYSTEM + ASK}),
    "an implicit pair's system": (
        DPO,
        {"system": BRIEF, "chosen": ASK + NILE, "rejected": ASK + SAND},
        PAIR | {"prompt": SYSTEM + ASK},
    ),
    "a plain pair's system": (
        DPO,
        {"system": BRIEF, "prompt": RIVER, "chosen": " Nile", "rejected": " Sand"},
        {"prompt": f"{BRIEF}\n\n{RIVER}", "chosen": " Nile", "rejected": " Sand"},
    ),
    "Axolotl's pair": (DPO, {"input": RIVER, "chosen": "Nile.", "rejected": "Sand."}, PAIR),
    "Argilla's pair": (DPO, {"instruction": RIVER, "chosen_response": "Nile.", "rejected_response": "Sand."}, PAIR),
    "ms-swift's pair": (DPO, {"messages": ASK + NILE, "rejected_response": "Sand."}, PAIR),
    "ms-swift's whole pair": (DPO, {"messages": ASK + NILE, "rejected_messages": ASK + SAND}, PAIR),
    "ms-swift's earlier pair": (DPO, {"query": RIVER, "response": "Nile.", "rejected_response": "Sand."}, PAIR),
    "LLaMA-Factory's tag": (KTO, {"instruction": RIVER, "output": "Nile.", "kto_tag": False}, USUAL | {"label": False}),
    "Axolotl's label": (KTO, {"instruction": RIVER, "completion": "Nile.", "label": True}, USUAL | {"label": True}),
    "a prompt's system": (GRPO, {"system": BRIEF, "prompt": ASK}, {"prompt": SYSTEM + ASK}),
    "a problem": (GRPO, {"problem": RIVER, "context": EGYPT}, {"prompt": IN_EGYPT}),
    "prompts alone": (GRPO, {"messages": ASK, "target": "Nile"}, {"prompt": ASK}),
}


def encoded(rows, chat, format=SFT):
    examples = encode_rows(as_rows(rows), chat, format)
    return [(s.tokens.tolist(), s.targets.tolist(), s.columns) for unit in examples for s in unit], examples.report


@pytest.mark.parametrize("route", [list, Dataset.from_list], ids=["list", "dataset"])
@pytest.mark.parametrize("case", SPELLINGS)
def test_a_spelling_gives_the_ids_of_the_usual_one(inst, case, route):
    format, row, usual = SPELLINGS[case]
    usual = usual or {name: row[name] for name in USUAL}
    assert natural_use(as_rows([row])) is format.use
    assert encoded(route([row]), inst, format)[0] == encoded([usual], inst, format)[0]


def test_a_question_that_is_rendered_already_is_not_rendered_again(inst):
    rendered = f"<|im_start|>user\n{RIVER}<|im_end|>\n<|im_start|>assistant\n"
    [(tokens, _, _)], _ = encoded([{"input": rendered, "output": "Nile."}], inst)
    assert inst.decode(tokens, verbatim=True) == f"{rendered}Nile.<|im_end|>"


@pytest.mark.parametrize(
    ("format", "answers"),
    [(SFT, {"completion": NILE}), (DPO, {"chosen": NILE, "rejected": SAND}), (KTO, {"completion": NILE, "label": 1})],
)
def test_an_answer_goes_on_from_a_prefill_as_a_sample_does(inst, format, answers):
    prompt = ASK + say("assistant", "River:")
    (tokens, targets, _), *_ = encoded([{"prompt": prompt} | answers], inst, format)[0]
    assert inst.decode(targets, verbatim=True) == "Nile.<|im_end|>"
    assert tokens == [*inst.prompt(prompt).tokens, *targets]


def test_axolotls_segments_are_trained_as_they_are_labelled(inst):
    pieces = [{"label": False, "text": "<|im_start|>Hello\n"}, {"label": True, "text": "Hi.<|im_end|>"}]
    [(tokens, targets, _)], _ = encoded([{"segments": pieces}], inst)
    assert inst.decode(tokens, verbatim=True) == "<|im_start|>Hello\nHi.<|im_end|>"
    assert inst.decode(targets, verbatim=True) == "Hi.<|im_end|>"


@pytest.mark.parametrize("case", [case for case, (format, *_) in SPELLINGS.items() if format is not GRPO])
def test_an_unknown_column_is_named_and_changes_nothing(inst, case):
    format, row, _ = SPELLINGS[case]
    draw = random.Random(case)
    name, value = "".join(draw.choices(string.ascii_letters, k=9)), draw.choice(["some words", 3, False, [2], {"a": 1}])
    found, report = encoded([row, row | {name: value}], inst, format)
    assert name in report.left_out
    assert found == encoded([row, row], inst, format)[0]


def test_a_column_that_rewards_get_counts_as_read(inst):
    row = {"prompt": ASK, "tests": ["a"], "weight": 0.5, "choices": ["Nile", "Sand"], "target_image": None}
    assert encoded([row], inst, GRPO)[1].left_out == ["choices (not in the prompt)"]


METADATA = {
    "id": 7,
    "source": "a book",
    "score": 0.25,
    "loss": 0.5,
    "weight": "5 kg",
    "skip_prompt_formatting": False,
    "custom_instruction": True,
    "original_question": "Which river?",
    "document": "rivers.pdf",
    "context_length": 9,
    "image_id": 12,
    "user": "Ada Lovelace",
    "labels": ["geography"],
    "in_gsm8k_train": False,
    "used_in_training": True,
    "is_train": True,
    "token_losses": [0.3, 2.1],
    "correct": [0, 1],
    "document_title": "Long rivers",
    "tool_choice": "auto",
    "function_call": "auto",
    "correct_option": "X",
    "stream_options": {"include_usage": True},
    "c": 42,
}


@pytest.mark.parametrize("row", [QA, {"messages": ASK + NILE}, {"text": RIVER}, IDS | {"labels": IDS["input_ids"]}])
def test_metadata_is_listed_and_stops_nothing(inst, row):
    found, report = encoded([METADATA | row], inst)
    assert found == encoded([row], inst)[0]
    assert set(report.left_out) == METADATA.keys() - row.keys()


def test_notes_on_how_a_conversation_was_made_stop_nothing(inst):
    notes = {"scenario": EGYPT, "context": "general", "source_document": EGYPT, "profile_image": "ada.png"}
    assert set(encoded([{"messages": ASK + NILE} | notes], inst)[1].left_out) == notes.keys()


@pytest.mark.parametrize(
    ("row", "format", "message"),
    [
        ({"messages": ASK + NILE, "audios": ["clips/1.wav"]}, SFT, "'audios' holds audio"),
        ({"prompt": ASK, "audio": {"array": [0.1], "sampling_rate": 8}}, GRPO, "'audio' holds audio"),
        (QA | {"image_path": "maps/nile.PNG"}, SFT, "'image_path' holds an image"),
        ({"prompt": say("user", "<image>Which?"), "picture": "nile.png"}, GRPO, "'picture' holds an image"),
        (QA | {"choices": ["Nile.", "Po"]}, SFT, "'choices' looks like part of the question"),
        (QA | {"choices": json.dumps({"text": ["Nile.", "Po"]})}, SFT, "'choices' looks like part of the question"),
        (QA | {"A": "Nile", "B": "Po"}, SFT, "'A' looks like part of the question"),
        (QA | {"instruction": "Be brief."}, SFT, "'instruction' looks like part of the question"),
        (QA | {"context": {"title": ["Egypt"]}}, SFT, "'context' looks like part of the question"),
        ({"prompt": RIVER, "completion": " Nile", "retrieved_passages": [EGYPT]}, SFT, "'retrieved_passages' looks"),
        (PAIR | {"sql_schema": "CREATE TABLE rivers"}, DPO, "'sql_schema' looks like part of the question"),
        (QA | {"tool_calls": [{"name": "look"}]}, SFT, "'tool_calls' holds tools or calls"),
        ({"prompt": RIVER, "completion": " Nile", "tools": [{"name": "look"}]}, SFT, "'tools' holds tools or calls"),
        (QA | {"document_text": "我们在埃及。"}, SFT, "'document_text' looks like part of the question"),
        (QA | {"opa": "Nile", "opb": "Po"}, SFT, "'opa' looks like part of the question"),
        ({"messages": ASK + NILE, "context": EGYPT}, SFT, "'context' looks like part of the question"),
        ({"title": "Egypt", "question": RIVER, "answers": {"text": ["Nile"]}}, SFT, "a string and .*='answers'"),
        (QA | {"use_for_training": False}, SFT, "'use_for_training' may say what is trained"),
        (QA | {"do_not_train": True}, SFT, "'do_not_train' may say what is trained"),
        ({"messages": ASK + NILE, "train_on_turns": [1]}, SFT, "'train_on_turns' may say what is trained"),
        (QA | {"sample_weight": "0.5"}, SFT, "'sample_weight' is 0.5"),
        (QA | {"label": -1}, SFT, "'label' is -1, which may mark a bad answer"),
        (IDS | {"mask": [True, True, False, False, False]}, SFT, "'mask' may say what is trained"),
        (IDS | {"is_answer": [0, 0, 0, 1, 1]}, SFT, "'is_answer' may say what is trained"),
        (IDS | {"position_ids": [0, 1, 5, 6, 7]}, SFT, "'position_ids' must count up by one"),
        ({"query": RIVER, "response": "Nile.", "output": "Po."}, SFT, "More than one fits"),
        ({"prompt": ASK, "gold": "Nile."}, SFT, "--column answer='gold'"),
        ({"question": RIVER, "chosen": "Nile.", "bad": "Sand."}, DPO, "--column chosen=NAME rejected=NAME"),
        ({"question": RIVER, "said": "Nile.", "good": True}, KTO, "--column completion='said' label=NAME"),
        ({"messages": ASK, "target": "Nile"}, SFT, "is for `burnish grpo`"),
        ({"instruction": RIVER, "Agent Reply": "Nile."}, SFT, "'agent reply' is not known to be one[^`]*$"),
    ],
)
def test_what_would_change_the_training_is_refused(inst, row, format, message):
    with pytest.raises(InputError, match=message):
        encoded([row], inst, format)


@pytest.mark.parametrize(
    ("row", "format", "finding"),
    [
        (QA | {"answer": ""}, SFT, "blank_answer"),
        ({"instruction": RIVER, "output": "  "}, SFT, "blank_answer"),
        ({"prompt": RIVER, "completion": ""}, SFT, "blank_answer"),
        ({"question": RIVER, "chosen": "", "rejected": "Sand."}, DPO, "blank_answer"),
        (QA | {"weight": "0"}, SFT, "marked_off"),
        (PAIR | {"train": False}, DPO, "marked_off"),
        (QA | {"kto_tag": False}, SFT, "labelled_false"),
        ({"messages": [*ASK, NILE[0] | {"weight": 0}]}, SFT, "no_target"),
    ],
)
def test_a_row_with_nothing_to_teach_is_dropped_and_counted(inst, row, format, finding):
    whole = {"answer": "Po.", "output": "Po.", "completion": " Po", "chosen": NILE, "messages": ASK + NILE}
    sound = {name: whole.get(name, value) for name, value in row.items() if name not in ("weight", "train", "kto_tag")}
    sound |= {"rejected": SAND} if format is DPO else {}
    _, report = encoded([sound, row], inst, format)
    assert (report.num_kept, report.counts) == (1, {finding: 1})


def test_a_later_conversation_without_an_answer_is_refused(inst):
    with pytest.raises(InputError, match="row 1: the conversation has no assistant turn"):
        encoded([{"messages": ASK + NILE}, {"messages": ASK}], inst)


def test_an_answer_beside_a_prompt_is_for_a_reward_unless_sft_is_asked_for(inst):
    row = {"prompt": ASK, "answer": "Nile."}
    assert natural_use(as_rows([row])) is Use.PROMPTS
    assert encoded([row], inst)[0] == encoded([USUAL], inst)[0]
