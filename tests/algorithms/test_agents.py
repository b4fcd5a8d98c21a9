"""Every method that samples, on episodes of several turns; and tiny models that are taught a call in real templates."""

import re
from unittest.mock import patch

import numpy as np
import pytest
import tokenizers
import torch
import transformers
import trl
from agents import END, OPTIONS, START, TEMPLATE, add, agent_tokenizer, build, call, model_for, play, text, user
from chat.corpus import BOS, EOS, markers, source, tokenizer_for
from datasets import Dataset
from pictured import noise, part, save_seeing, small_processor
from plain import distance, flat_weights, plain_logprobs
from transformers.utils import get_json_schema

import burnish

ADD = call("add", a=2, b=3)
TAIL = f"{ADD}{END}\n{START}tool\n5{END}\n{START}assistant\nIt makes five{END}"
ROWS = [{"prompt": user("Go"), "privileged_context": "Hint", "completion": [{"role": "assistant", "content": "5"}]}] * 2
METHODS = {
    **{method: {} for method in ("GRPO", "RLOO", "DPPO", "GRPOWithReplayBuffer", "Distillation", "SDFT")},
    "GFPO": {
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "num_remains_in_group": 2,
        "group_filter": "shortest",
    },
    "PPO": {"response_length": 200},
    "OnlineDPO": {"max_new_tokens": 200},
    "GKD": {"lmbda": 1.0},
    "SDPO": {},
    "SSD": {"temperature": 0.5},
}


class Opening:
    def reset(self):
        return " on"

    def get_reward(self):
        return {"reward": None, "feedback": "Too slow"}


def teacher_for(method):
    return {"teacher_model": model_for(agent_tokenizer(), seed=1)} if method in ("Distillation", "GKD") else {}


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_on_the_turns_of_an_episode(method, tmp_path):
    given = {"tools": [add], "environment_factory": Opening, "train_dataset": ROWS} | teacher_for(method)
    trainer = play(tmp_path, ADD, "It makes five", method=method, options=METHODS[method], **given)
    assert trainer.entry["tools/call_frequency"] == 1
    assert np.isfinite(trainer.entry["grad_norm"])
    assert trainer.trained
    for sequence in trainer.trained:
        assert (
            text(trainer, sequence.tokens)
            == f"{START}system\nadd;{END}\n{START}user\nGo on{END}\n{START}assistant\n{TAIL}"
        )
        assert text(trainer, sequence.targets) == f"{ADD}{END}It makes five{END}"


@pytest.mark.parametrize("method", METHODS)
def test_every_method_takes_a_rollout_func(method, tmp_path):
    def rollout_func(prompts, trainer):
        one = {"prompt_ids": [1], "completion_ids": [40] * 24, "logprobs": [-5.0] * 24, "env_mask": [1, 0] * 12}
        return {key: [value] * len(prompts) for key, value in one.items()}

    trainer = build(
        tmp_path, method, METHODS[method], rollout_func=rollout_func, train_dataset=ROWS, **teacher_for(method)
    )
    trainer.train()
    assert {(len(sequence.tokens), len(sequence.at)) for sequence in trainer.trained} == {(25, 12)}


def test_gkds_teacher_plays_the_prompts_of_a_stream_of_conversations(tmp_path):
    rows = Dataset.from_list([{"messages": user("Go") + ROWS[0]["completion"]}] * 2).to_iterable_dataset()
    given = {"tools": [add], "train_dataset": rows} | teacher_for("GKD")
    trainer = play(tmp_path, ADD, "It makes five", method="GKD", options={"lmbda": 0.0, "seq_kd": True}, **given)
    assert text(trainer, trainer.trained[0].tokens).endswith(f"Go{END}\n{START}assistant\n{TAIL}")


@pytest.mark.parametrize("from_teacher", [False, True])
def test_sdfts_teacher_reads_the_task_the_hint_and_the_results(from_teacher, tmp_path):
    given = {"tools": [add], "environment_factory": Opening, "train_dataset": ROWS}
    trainer = play(
        tmp_path, ADD, "It makes five", method="SDFT", options={"generate_from_teacher": from_teacher}, **given
    )
    student, head = trainer.trained[0], f"{START}system\nadd;{END}\n{START}user\nGo on"
    view = student.teacher.view
    assert text(trainer, student.tokens) == f"{head}{END}\n{START}assistant\n{TAIL}"
    assert text(trainer, view.tokens) == f"{head}\n\nHint{END}\n{START}assistant\n{TAIL}"
    assert view.tokens[view.at + 1].tolist() == student.targets.tolist()
    assert ("on\n\nHint" in text(trainer, trainer.asked[0].tokens)) == from_teacher


def test_sdpos_teacher_reads_a_whole_success_and_the_feedback_on_that_attempt(tmp_path):
    def judge(prompts):
        return [{"reward": 0, "feedback": "Wrong"}, 1]

    templates = {"reprompt_template": "{prompt}|{solution}|{feedback}", "feedback_template": "{feedback_raw}"}
    options = templates | {"solution_template": "{successful_previous_attempt}", "include_environment_feedback": True}
    given = {"tools": [add], "environment_factory": Opening, "reward_funcs": judge}
    trainer = play(tmp_path, ADD, "It makes five", method="SDPO", options=options, **given)
    views = [text(trainer, sequence.teacher.view.tokens).partition("user\n")[2] for sequence in trainer.trained]
    solution, rest = f"{ADD}\ntool\n5\nassistant\nIt makes five", f"{END}\n{START}assistant\n{TAIL}"
    assert views == [f"Go on|{solution}|Wrong\nToo slow{rest}", f"Go on||Too slow{rest}"]


def test_online_dpo_prefers_the_better_episode_and_keeps_the_tools_in_a_long_prompt(tmp_path, caplog):
    class Numbered:
        made = iter("abcdef")

        def __init__(self):
            self.letter = next(self.made)

        def reset(self):
            pass

        def act(self):
            """Acts."""
            return self.letter

    options = {"max_new_tokens": 100, "max_length": 110, "per_device_train_batch_size": 1}
    trainer = play(tmp_path, call("act"), "So", method="OnlineDPO", environment_factory=Numbered, options=options)
    chosen, rejected = (text(trainer, side.tokens) for side in trainer.trained)
    assert (chosen.startswith(f"{START}system\nact;"), "tool\nb" in chosen, "tool\na" in rejected) == (True, True, True)
    assert trainer.entry["loss"] == pytest.approx(np.log(2))
    assert "max_length" in caplog.text


def test_grpo_with_tools_makes_trls_update(tmp_path):
    tokenizer = tokenizer_for("qwen3_instruct_2507")
    tokenizer.eos_token, tokenizer.pad_token, tokenizer.padding_side = END, BOS, "left"
    model_for(tokenizer).save_pretrained(tmp_path / "model")

    def write(prompt):
        """By turns a call and then an answer, and an answer alone."""
        prompt = tokenizer.decode(prompt)
        made = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'
        return tokenizer.encode(("Five" if "<tool_response>" in prompt else next(firsts) or made) + END)

    async def ours(sampler, prompt, params, affinity):
        ids = np.array(write(prompt.tokens))
        return [burnish.Completion(ids, np.zeros(len(ids)), "stop", 0)]

    def theirs(model, input_ids, **_):
        written = [torch.tensor(write(row)) for row in input_ids]
        return torch.cat([input_ids, torch.nn.utils.rnn.pad_sequence(written, True, tokenizer.pad_token_id)], 1)

    def reward(completions, completion_ids, **_):
        seen.append(([[(m["role"], m["content"]) for m in messages] for messages in completions], completion_ids))
        return [float(len(messages)) for messages in completions]

    updates, logs, seen = [], [], []
    for library in (burnish, trl):
        firsts = iter(["", "Six"])
        trainer = library.GRPOTrainer(
            str(tmp_path / "model"),
            reward,
            library.GRPOConfig(str(tmp_path / "out"), num_generations=2, gradient_checkpointing=False, **OPTIONS),
            Dataset.from_list([{"prompt": user("Go")}]),
            processing_class=tokenizer,
            tools=[add],
        )
        before = flat_weights(trainer.model)
        with (
            patch.object(burnish.Sampler, "sample", ours),
            patch.object(transformers.GenerationMixin, "generate", theirs),
        ):
            trainer.train()
        updates.append(flat_weights(trainer.model) - before)
        names = ("tools/call_frequency", "tools/failure_frequency", "completions/mean_length", "reward", "loss")
        logs.append([trainer.state.log_history[0][name] for name in names])
    assert seen[0] == seen[1]
    assert logs[0] == pytest.approx(logs[1], abs=1e-4)
    assert distance(*updates) < 2e-4


def worded_tokenizer(name):
    """With a token for each word of the template, so that a prompt with its schemas stays short."""
    special = sorted(markers(name, "all"))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    bytewise = burnish.Chat(tokenizer_for(name))
    [rendered] = bytewise.sequences(LESSON, tools=[find], append_only=True)
    pieces = re.split("|".join(map(re.escape, special)), bytewise.decode(rendered.tokens, verbatim=True))
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(pieces, tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    backend.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=source(name), bos_token=BOS, eos_token=EOS
    )


def find(zip: str, count: int, exact: bool) -> str:
    """Finds.

    Args:
        zip: Where.
        count: How many.
        exact: Whether.
    """
    return repr((zip, count, exact))


ARGUMENTS = {"zip": "10115", "count": 3, "exact": True}
LESSON = [
    *user("Go"),
    {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "find", "arguments": ARGUMENTS}}]},
    {"role": "tool", "name": "find", "content": find(**ARGUMENTS)},
    {"role": "assistant", "content": "Found"},
]
FAMILIES = {
    "JSON calls": "qwen2_5",
    "XML parameters": "qwen3_coder",
    "pythonic calls": "lfm2_2_5_v2",
    "channels": "gptoss",
    "rewrites history": "qwen3",
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_is_taught_a_call_makes_it_in_grpo(family, tmp_path):
    tokenizer = worded_tokenizer(FAMILIES[family])
    model = model_for(tokenizer, initializer_range=0.05, num_hidden_layers=1)
    options = OPTIONS | {"optim": "adamw_torch", "learning_rate": 0.02, "max_steps": 80, "logging_steps": 80}
    args = burnish.SFTConfig(str(tmp_path), **options, assistant_only_loss=True, max_length=None)
    rows = [{"messages": LESSON, "tools": [get_json_schema(find)]}]
    burnish.SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer).train()

    options = {"learning_rate": 0.0, "temperature": 0.5, "max_completion_length": 120, "max_tool_calling_iterations": 1}
    trainer = build(tmp_path, options=options, tokenizer=tokenizer, model=model, tools=[find])
    trainer.train()
    assert len(trainer.trained) == 2
    for messages, sequence in zip(trainer.scored[0].completions, trainer.trained, strict=True):
        assert messages[1] == {"role": "tool", "name": "find", "content": "('10115', 3, True)"}
        assert messages[2]["role"] == "assistant"
        assert "('10115', 3, True)" in text(trainer, sequence.tokens[~sequence.trained])
        assert "3, True)" not in text(trainer, sequence.targets)
        plain = plain_logprobs(trainer.model, sequence, 0.5).detach()
        np.testing.assert_allclose(sequence.columns["sampler_logprobs"], plain, atol=1e-3)
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < 1e-3


def seeing_processor():
    parts = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    return small_processor(chat_template=TEMPLATE.replace("{{ m.content }}", content))


def test_an_empty_crop_is_an_observation_and_the_rows_image_is_left_alone(tmp_path):
    class Cropper:
        def reset(self, image):
            self.image = image
            image.paste(0, (0, 0, 4, 4))

        def crop(self):
            """Crops."""
            return self.image.crop((5, 5, 5, 5))

    processor, rows = seeing_processor(), [row | {"image": noise(0)} for row in ROWS]
    given = {"model": save_seeing(tmp_path / "model", processor), "processing_class": processor, "train_dataset": rows}
    trainer = play(tmp_path, call("crop"), "So", environment_factory=Cropper, **given)
    assert "The image cannot be shown" in text(trainer, trainer.trained[0].tokens)
    assert trainer.state.log_history[0]["tools/failure_frequency"] == 1
    assert all(row["image"].tobytes() == noise(0).tobytes() for row in rows)


@pytest.mark.parametrize("method", ["GRPO", "SDFT"])
def test_images_from_reset_and_from_tools_are_seen(method, tmp_path):
    class Camera:
        def reset(self):
            return [part(" this:"), part(noise(0))]

        def look(self):
            """Looks."""
            return noise(1)

    processor = seeing_processor()
    given = {"model": save_seeing(tmp_path / "model", processor), "processing_class": processor, "train_dataset": ROWS}
    options = {"learning_rate": 0.0}
    trainer = play(tmp_path, call("look"), "So", method=method, options=options, environment_factory=Camera, **given)
    student = trainer.trained[0]
    assert text(trainer, student.targets) == f"{call('look')}{END}So{END}"
    pixels = processor.image_processor([[noise(0), noise(1)]], return_tensors="pt")
    pixels = {name: pixels[name] for name in ("pixel_values", "pixel_attention_mask")}
    for sequence in filter(None, (student, student.teacher.view)):
        assert len(sequence.media) == 2
        logits = trainer.model(input_ids=torch.tensor(sequence.tokens)[None], **pixels).logits[0, sequence.at]
        plain = logits.log_softmax(-1)[range(len(sequence.at)), sequence.targets]
        torch.testing.assert_close(trainer.learner.forward([sequence])[0].logprobs, plain, atol=1e-4, rtol=1e-4)
