"""Tiny Qwen-VL models behind their real processors: mRoPE and video. Run by `make test-video`, for torchvision."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from pictured import METHODS, answer, build, check_sight, noise, save_seeing, says, served, train_watched
from tiny import letter_tokenizer

from burnish import Chat, InputError
from burnish.data import as_rows, encode_prompts

MARKS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
MARKS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}


def clip(seed, count=4):
    return np.stack([noise(seed + n, (8, 12)) for n in range(count)])


PROMPTS = [says(clip(0), "What moves?"), says("No image."), says("Is", noise(1), "in", clip(5), "or", noise(2, (8, 8)))]
ALTERED = says(clip(10), "What moves?")


def qwen_processor(architecture):
    tokenizer = letter_tokenizer()
    tokenizer.add_tokens(list(MARKS.values()), special_tokens=True)
    shape = {"patch_size": 2, "merge_size": 2, "size": {"shortest_edge": 16, "longest_edge": 1024}}
    family, template = {"qwen2_vl": ("Qwen2VL", "qwen2_5_vl"), "qwen3_vl": ("Qwen3VL", "qwen3_vl")}[architecture]
    templates = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    return getattr(transformers, f"{family}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(**shape),
        video_processor=getattr(transformers, f"{family}VideoProcessor")(**shape),
        tokenizer=tokenizer,
        chat_template=(templates / f"{template}.jinja").read_text(),
    )


@pytest.fixture(scope="module", params=["qwen2_vl", "qwen3_vl"])
def model(request, tmp_path_factory):
    processor = qwen_processor(request.param)
    ids = {f"{name}_token_id": processor.tokenizer.convert_tokens_to_ids(text) for name, text in MARKS.items()}
    return save_seeing(tmp_path_factory.mktemp("qwen"), processor, request.param, **ids)


@pytest.mark.parametrize("method", METHODS)
def test_a_method_trains_on_what_the_plain_model_sees(method, model, tmp_path):
    teacher = {}
    if method == "Distillation":
        teacher["teacher_model"] = transformers.AutoModelForImageTextToText.from_pretrained(model)
        teacher["teacher_model"].lm_head.weight.data.mul_(2)
    trainer = build(method, model, PROMPTS, tmp_path, **teacher)
    weight = trainer.model.model.visual.patch_embed.proj.weight
    before = weight.detach().clone()
    check_sight(trainer, PROMPTS, ALTERED)
    assert not weight.equal(before)


def test_changing_an_image_changes_the_logprobs(model, tmp_path):
    prompts = [says(noise(0), "What?")]
    check_sight(build("SFT", model, prompts, tmp_path), prompts, says(noise(1), "What?"))


def test_the_sampler_agrees_with_the_learner(model, tmp_path):
    trainer = build("GRPO", model, PROMPTS, tmp_path, options={"learning_rate": 0.0})
    sequences = train_watched(trainer)
    for sequence, scores in zip(sequences, trainer.learner.forward(sequences), strict=True):
        assert scores.logprobs.numpy() == pytest.approx(sequence.columns["sampler_logprobs"], abs=1e-4)


def test_a_conversation_has_the_served_ids_and_trains_no_placeholder(model):
    chat, messages = Chat.load(model), PROMPTS[2] + answer("Yes.") + PROMPTS[0] + answer("That.")
    sequence = chat.transcript(messages)
    assert sequence.tokens.tolist() == served(chat.processing_class, messages, prompt=False)["input_ids"][0].tolist()
    assert not any(mark in chat.decode(sequence.targets, verbatim=True) for mark in MARKS.values())


def test_each_spelling_of_a_video_gives_the_served_pixels(model, tmp_path):
    chat, frames, asked = Chat.load(model), [noise(n, (8, 12)) for n in range(4)], says("What moves?")
    for n, frame in enumerate(frames):
        frame.save(tmp_path / f"{n}.png")
    marked = {"prompt": says("<video>What moves?"), "videos": [[f"{n}.png" for n in range(4)]]}
    (tmp_path / "train.jsonl").write_text(json.dumps(marked))
    rows = [{"prompt": asked, "video": video} for video in (frames, clip(0), clip(0).tolist())]
    expected = served(chat.processing_class, PROMPTS[0])
    for row in [*encode_prompts(as_rows(rows), chat), *encode_prompts(as_rows(tmp_path / "train.jsonl"), chat)]:
        assert row.tokens.tolist() == expected["input_ids"][0].tolist()
        np.testing.assert_array_equal(row.media[0].inputs["pixel_values_videos"], expected["pixel_values_videos"])


def test_a_video_file_that_cannot_be_decoded_names_its_row(model, tmp_path):
    (tmp_path / "clip.mp4").write_bytes(b"no video")
    for video in (str(tmp_path / "clip.mp4"), b"no video"):
        with pytest.raises(InputError, match="In row 0: The processor fails on the images or videos"):
            encode_prompts(as_rows([{"prompt": says("What?"), "video": video}]), Chat.load(model))


def test_processor_kwargs_change_the_size(model):
    chat = Chat.load(model, processor_kwargs={"size": {"shortest_edge": 16, "longest_edge": 64}})
    assert len(chat.prompt(says(noise(0))).tokens) < len(Chat.load(model).prompt(says(noise(0))).tokens)
