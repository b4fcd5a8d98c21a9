"""What the distillation trainers learn, what their teachers read, and what they refuse."""

import dataclasses
import inspect
import json
from importlib import import_module
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from plain import algorithm_of, flat_weights
from taught import STOP, TEXTS, build, byte_tokenizer, logged, save_model, scripted, user
from tiny import tiny_model
from trl_surface import as_in_trl

import burnish
from burnish import InputError, Sequence
from burnish.algorithms.sdpo import Reprompter
from burnish.configs.options import declarations
from burnish.data import PromptRow
from burnish.sequence import Episode

PROMPTS = [{"prompt": user(text), "privileged_context": "Say a."} for text in TEXTS]
CHATS = [{"messages": [*user(text), {"role": "assistant", "content": text[::-1]}]} for text in TEXTS]
SHORT = {"max_completion_length": 4}
PAIRS = SHORT | {"num_generations": 2}
LEARN = {"optim": "adamw_torch", "learning_rate": 5e-3, "max_steps": 12, "per_device_train_batch_size": 8}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("student"))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("teacher"), seed=1, initializer_range=0.02)


def won(completions, **_):
    return [1.0] * len(completions)


def first_step(trainer):
    with scripted(4):
        return [sequence for unit in algorithm_of(trainer).step(0).units for sequence in unit]


def teacher_prompt(sequence):
    return sequence.teacher.view.tokens[: -len(sequence.at)]


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize("method", ["Distillation", "GKD", "SDFT", "SDPO"])
def test_the_interface_is_trls(method):
    def interface(library):
        fields = dataclasses.fields(getattr(library, f"{method}Config"))
        parameters = as_in_trl(inspect.signature(getattr(library, f"{method}Trainer")).parameters.values())
        return {f.name: f.default for f in fields}, [(p.name, p.default) for p in parameters]

    ours = interface(burnish)
    theirs = interface(import_module("trl" if method == "Distillation" else f"trl.experimental.{method.lower()}"))
    differing = {name for name, default in theirs[0].items() if ours[0][name] != default}
    wording = {"reprompt_template", "solution_template", "feedback_template"}
    assert differing <= {"torch_compile", "fp16", "activation_offloading", "max_length", *wording}
    assert ours[1] == theirs[1]
    assert set(declarations(getattr(burnish, f"{method}Config"))) == set(ours[0])


@pytest.mark.parametrize("method", ["Distillation", "GKD", "SDFT", "SDPO"])
def test_the_student_approaches_its_teacher(method, model, teacher):
    rows, options, arguments = {
        "Distillation": (PROMPTS, SHORT, {"teacher_model": teacher}),
        "GKD": (CHATS, {"max_new_tokens": 4}, {"teacher_model": teacher}),
        "SDFT": (PROMPTS, PAIRS | {"max_steps": 24, "learning_rate": 3e-3}, {}),
        "SDPO": (PROMPTS, PAIRS | {"distillation_mode": "full_logits"}, {"reward_funcs": won}),
    }[method]
    trainer = build(method, model, rows, LEARN | options, **arguments)
    trainer.train()
    losses = logged(trainer, "loss")
    assert fmean(losses[-3:]) < 0.8 * fmean(losses[:3])


@pytest.mark.parametrize("live", [False, True])
def test_ssd_sharpens_and_samples_from_the_weights_that_it_is_told(live, model):
    options = SHORT | {"top_k": 1, "filter_empty": False, "sample_from_live_model": live}
    trainer = build("SSD", model, PROMPTS, LEARN | options)

    def sampled_logprobs():
        algorithm = algorithm_of(trainer)
        groups = algorithm.prefetcher.collect(algorithm.request([0, 1])).groups
        return [episode.sequence.columns["sampler_logprobs"] for group in groups for episode in group]

    before = sampled_logprobs()
    trainer.train()
    losses = logged(trainer, "ssd/cross_entropy_loss")
    assert losses[-1] < 0.8 * losses[0]
    assert np.allclose(before, sampled_logprobs(), atol=1e-5) != live


def test_ssd_samples_as_its_paper_does_unless_told_otherwise_and_never_without_a_gap(model):
    def sampling(**options):
        trainer = build("SSD", model, PROMPTS, SHORT | options)
        params = trainer._method.collector(trainer._splits.train, trainer.learner, "teacher").params
        return params.temperature, params.top_k, params.top_p

    assert sampling() == (1.6, 20, 0.8)
    assert sampling(top_k=5) == (1, 5, 1)
    assert sampling(generation_kwargs={"temperature": 0.6}) == (0.6, 0, 1)
    with pytest.raises(InputError, match="leaves none"):
        sampling(temperature=1.0)


def test_ssd_says_why_a_batch_taught_nothing(model, caplog):
    trainer = build("SSD", model, PROMPTS, SHORT | {"max_steps": 1})
    before = flat_weights(trainer.model)
    with scripted(4):
        trainer.train()
    assert "filter_empty=False" in caplog.text
    assert torch.equal(flat_weights(trainer.model), before)


def test_gkd_draws_each_steps_source_and_the_teacher_can_write(model, teacher):
    options = {"lmbda": 0.25, "max_new_tokens": 2, "temperature": 1.0}
    trainer = build("GKD", model, CHATS, options | {"seq_kd": True}, teacher_model=teacher)
    algorithm = algorithm_of(trainer)
    by_student = [algorithm.draw(step) is algorithm.student for step in range(400)]
    assert fmean(by_student) == pytest.approx(0.25, abs=0.05)
    for step, weights in ((by_student.index(True), "policy"), (by_student.index(False), "teacher")):
        [sequence], *_ = algorithm.step(step).units
        [scores] = trainer.learner.forward([sequence], weights=weights)
        np.testing.assert_allclose(sequence.columns["sampler_logprobs"], scores.logprobs, atol=1e-4)


def test_a_teacher_without_rows_in_a_step_has_no_divergence(model, teacher):
    rows = [{"prompt": text, "teacher_id": i // 4} for i, text in enumerate(TEXTS)]
    options = SHORT | {"shuffle_dataset": False, "max_steps": 2}
    trainer = build("Distillation", model, rows, options, teacher_model={0: teacher, 1: model})
    trainer.train()
    first, second = trainer.state.log_history[:2]
    assert (first["teacher/0/token_frac"], first["teacher/1/token_frac"]) == (1, 0)
    assert first["teacher/0/jsd"] == pytest.approx(first["loss"], abs=1e-4)
    assert "teacher/1/jsd" not in first and "teacher/0/jsd" not in second


@pytest.mark.parametrize(("method", "rows"), [("Distillation", PROMPTS), ("GKD", CHATS)])
def test_a_teacher_with_another_vocabulary_is_refused(method, rows, model, tmp_path, caplog):
    with pytest.raises(InputError, match="another vocabulary: 256 ids differ"):
        build(method, model, rows, teacher_model=save_model(tmp_path, reverse=True))
    with pytest.raises(InputError, match="has 300 tokens and the trained one 259"):
        build(method, model, rows, teacher_model=tiny_model(vocab_size=300))
    assert "only the vocabularies' sizes are compared" in caplog.text


def test_one_flag_lets_a_teachers_own_code_run(model, tmp_path, caplog):
    folder = Path(save_model(tmp_path))
    (folder / "own.py").write_text("import transformers\nclass Own(transformers.PreTrainedTokenizerFast): pass\n")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    options = {"teacher_model_name_or_path": str(folder)}
    with pytest.raises(InputError, match="trust_remote_code"):
        build("Distillation", model, PROMPTS, options)
    build("Distillation", model, PROMPTS, options | {"trust_remote_code": True})
    assert caplog.text.count("trust_remote_code is on") == 1 and "No tokenizer" not in caplog.text


def test_a_teachers_hub_token_is_not_recorded():
    config = burnish.GKDConfig(teacher_model_init_kwargs={"token": "hf_secret"})
    assert "hf_secret" not in str(config.to_dict())


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("method", ["SDFT", "SDPO"])
def test_what_the_teacher_is_shown_stays_text_and_whole(method, chat, model, caplog):
    question, context = "{privileged_context} {0}?", "{prompt} }<|stop|>{ and so on"
    rows = [{"prompt": user(question) if chat else question, "privileged_context": context}] * 2
    options, arguments = PAIRS | {"max_prompt_length": 10}, {}
    if method == "SDPO":
        options |= {"include_environment_feedback": True, "use_successful_as_teacher": False}
        arguments = {"reward_funcs": won}
    trainer = build(method, model, rows, options, **arguments)
    sequence = first_step(trainer)[0]
    shown = trainer.chat.decode(teacher_prompt(sequence), verbatim=True)
    assert question in shown and context in shown
    assert list(teacher_prompt(sequence)).count(STOP) == chat
    assert question in trainer.chat.decode(sequence.tokens) and "kept whole" in caplog.text


def test_sdpo_counts_the_prompts_that_are_too_long_and_says_that_nothing_is_learned(model, caplog):
    trainer = build("SDPO", model, PROMPTS, PAIRS | {"max_reprompt_len": 20, "max_steps": 1}, reward_funcs=won)
    before = flat_weights(trainer.model)
    trainer.train()
    assert logged(trainer, "self_distillation/overlong_fraction") == [1]
    assert "max_reprompt_len" in caplog.text and "Nothing is being distilled" in caplog.text
    assert torch.equal(flat_weights(trainer.model), before)


def test_sdpo_without_distillation_is_grpo(model):
    def first(completion_ids, **_):
        return [ids[0] % 3 or None for ids in completion_ids]

    def trained(method, options):
        trainer = build(
            method, model, PROMPTS, SHORT | {"num_generations": 4, "beta": 0.3} | options, reward_funcs=first
        )
        with scripted(4):
            trainer.train()
        assert logged(trainer, "kl")[-1] > 0
        return flat_weights(trainer.model)

    torch.testing.assert_close(trained("SDPO", {"distillation_weight": 0.0}), trained("GRPO", {}))


@pytest.mark.parametrize("text", ["<think>a\nb</think>\n4", "the prompt opened it</think>4", "4"])
def test_thinking_is_removed_from_a_solution(text):
    chat = burnish.Chat(byte_tokenizer())
    switches = dict.fromkeys(["use_solutions", "use_own_solution", "remove_thinking"], True)
    switches |= dict.fromkeys(["use_feedback", "feedback_beside_solution"], False)
    reprompter = Reprompter(chat=chat, template="", solution_template="", feedback_template="", **switches)
    episode = Episode(Sequence.from_completion([1], chat.prompt(text).tokens), "stop", np.ones(1), text)
    [hint] = reprompter.hints(PromptRow("", "?", np.ones(1), {}), [episode], [True])
    assert hint.solution == "4"


def test_a_teachers_prompt_must_leave_room_for_the_completion(tmp_path):
    folder = save_model(tmp_path, "gpt2", n_positions=40)
    rows = [{"prompt": "a", "privileged_context": "b" * n} for n in (1, 30)]
    with pytest.raises(InputError, match=r"row 1: the teacher's prompt has 33 tokens.* to 7 or less"):
        build("SDFT", folder, rows, {"num_generations": 2, "max_completion_length": 8})


@pytest.mark.parametrize(
    ("method", "rows", "arguments", "message"),
    [
        ("Distillation", PROMPTS, {"teacher_model": None}, "no teacher"),
        ("Distillation", CHATS, {}, "burnish sft"),
        ("Distillation", PROMPTS, {"teacher_model": {"a": tiny_model()}}, "row 0: 'teacher_id' is None.*: a"),
        ("Distillation", PROMPTS, {"tools": [len]}, "tool len"),
        ("GKD", [{"text": "a b"}], {}, "has no prompt"),
        ("GKD", [*CHATS, {"messages": user("a")}], {}, "row 8: .*assistant's answer"),
        ("GKD", CHATS, {"formatting_func": str}, "no prompt"),
        ("GKD", CHATS, {"teacher_model": {"a": "b"}}, "one teacher"),
        ("SDFT", [*PROMPTS, {"prompt": user("a")}], {}, "row 8: 'privileged_context' is missing"),
        ("SDFT", [{"prompt": "a", "privileged_context": 3}], {}, "must be a string or a list"),
        ("SDPO", [{"prompt": [{"role": "system", "content": "a"}]}], {"reward_funcs": won}, "no user turn"),
        ("SDPO", PROMPTS, {}, "reward_funcs"),
    ],
)
def test_wrong_data_and_arguments_are_refused(method, rows, arguments, message, model):
    arguments = ({"teacher_model": model} if method in ("Distillation", "GKD") else {}) | arguments
    with pytest.raises(InputError, match=message):
        build(method, model, rows, {"per_device_train_batch_size": 8}, **arguments)


def test_feedback_that_never_comes_is_pointed_out(model, caplog):
    options = PAIRS | {"include_environment_feedback": True, "max_completion_length": 3, "max_steps": 1}
    build("SDPO", model, [{"prompt": "a"}], options, reward_funcs=won).train()
    assert "no sample of the first batch had any" in caplog.text


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("Distillation", {"beta": 1.5}, "from 0 to 1"),
        ("Distillation", {"num_generations": 2}, "samples once"),
        ("GKD", {"packing": True}, "packing"),
        ("GKD", {"loss_type": "dft"}, "beta"),
        ("GKD", {"lmbda": 1.0, "seq_kd": True}, "lmbda below 1"),
        ("SDFT", {"distillation_mode": "sampled_token"}, "distillation_alpha=1"),
        ("SDFT", {"distillation_mode": "full_logits", "distillation_topk": 5}, "topk_logits"),
        ("SDFT", {"teacher_update_rate": 0.1}, "ema"),
        ("SDFT", {"teacher_prompt_template": "{prompt}"}, "{privileged_context}"),
        ("SDFT", {"teacher_prompt_template": '{privileged_context} {"a": 1}'}, "brace doubled"),
        ("SDFT", {"num_loss_tokens_to_skip": 256}, "below 256"),
        ("SDFT", {"use_teacher_server": True}, "beside the student"),
        ("SDPO", {"distillation_mode": "topk_logits"}, "needs distillation_topk"),
        ("SDPO", {"beta": 0.1}, "distillation_weight below 1"),
        ("SDPO", {"distillation_weight": 0.0, "feedback_template": "{feedback_raw}"}, "feedback_template has no"),
        ("SDPO", {"use_successful_as_teacher": False}, "never be shown"),
        ("SDPO", {"reprompt_template": "{prompt}"}, "no {solution}"),
        ("SDPO", {"distillation_weight": 0.5, "num_generations": 1}, "2 or more"),
    ],
)
def test_options_that_would_be_ignored_or_wrong_are_refused(method, options, message):
    with pytest.raises(InputError) as raised:
        getattr(burnish, f"{method}Config")(**options)
    assert message in str(raised.value)
