import json
import os
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from pictured import (
    METHODS,
    answer,
    build,
    check_sight,
    noise,
    plain_logprobs,
    save_seeing,
    says,
    served,
    small_processor,
    train_watched,
)
from tiny import tiny_model

from burnish import Chat, InputError
from burnish.cli import main
from burnish.sequence import Sequence

PROMPTS = [says(noise(0), "What is it?"), says("No image."), says("Is", noise(1, (16, 4)), "like", noise(2))]
ALTERED = says(noise(3), "What is it?")


@pytest.fixture(scope="module")
def processor():
    return small_processor()


@pytest.fixture(scope="module")
def model(tmp_path_factory, processor):
    return save_seeing(tmp_path_factory.mktemp("seeing"), processor)


def tower(trainer):
    return torch.cat([weight.detach().flatten() for weight in trainer.model.model.vision_model.parameters()])


@pytest.mark.parametrize("method", [*METHODS, "RLOO", "OnlineDPO", "GKD", "SSD"])
def test_a_method_trains_on_what_the_plain_model_sees(method, model, processor, tmp_path):
    options = {"GKD": {"lmbda": 1.0}, "SSD": {"filter_empty": False}}.get(method)
    teacher = {"teacher_model": save_seeing(tmp_path, processor, seed=1)} if method in ("GKD", "Distillation") else {}
    trainer = build(method, model, PROMPTS, tmp_path, options=options, processing_class=processor, **teacher)
    before = tower(trainer)
    for sequence in check_sight(trainer, PROMPTS, ALTERED):
        assert "sampler_logprobs" in sequence.columns or method in ("SFT", "DPO", "KTO")
    assert not torch.equal(tower(trainer), before)


@pytest.mark.parametrize("method", ["GRPO", "GKD"])
def test_the_sampler_is_shown_the_images(method, model, processor, tmp_path):
    options = {"learning_rate": 0.0, "temperature": 1.0} | ({"lmbda": 1.0} if method == "GKD" else {})
    trainer = build(method, model, PROMPTS, tmp_path, options=options, processing_class=processor)
    sequences = train_watched(trainer)
    for sequence, scores in zip(sequences, trainer.learner.forward(sequences), strict=True):
        assert scores.logprobs.numpy() == pytest.approx(sequence.columns["sampler_logprobs"], abs=1e-4)


@pytest.mark.parametrize(
    ("method", "options"),
    [("SDFT", {}), ("SDFT", {"generate_from_teacher": True}), ("SDPO", {"include_environment_feedback": True})],
)
def test_a_teachers_view_carries_the_images(method, options, model, processor, tmp_path):
    trainer = build(method, model, PROMPTS, tmp_path, options=options, processing_class=processor)
    taught = [sequence for sequence in train_watched(trainer) if sequence.teacher.view is not None]
    keys = {tuple(media.key for media in trainer.chat.prompt(prompt).media) for prompt in PROMPTS}
    assert {tuple(media.key for media in sequence.media) for sequence in taught} == keys
    for sequence in taught:
        view = sequence.teacher.view
        assert len(view.tokens) > len(sequence.tokens)
        for ours, theirs in zip(sequence.media, view.media, strict=True):
            assert ours.key == theirs.key
            assert sequence.tokens[ours.start : ours.stop].tolist() == view.tokens[theirs.start : theirs.stop].tolist()


def test_a_completion_keeps_its_own_images_after_another_prompt(processor):
    chat, rest = Chat(processor), answer("a") + says(noise(4), "And?") + answer("b")
    (sequence,), (expected,) = (chat.sequences(prompt + rest) for prompt in (PROMPTS[0], PROMPTS[2]))
    moved = sequence.after(expected.prompt)
    assert moved.tokens.tolist() == expected.tokens.tolist() and moved.at.tolist() == expected.at.tolist()
    assert [(m.start, m.key) for m in moved.media] == [(m.start, m.key) for m in expected.media]


def test_a_policy_that_samples_the_placeholder_goes_on_training(model, processor, tmp_path):
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(model)
    loaded.lm_head.weight.data[processor.image_token_id] = 0
    loaded.lm_head.bias = torch.nn.Parameter(torch.zeros(len(processor.tokenizer)))
    loaded.lm_head.bias.data[processor.image_token_id] = 12
    trainer = build("GRPO", loaded, PROMPTS, tmp_path, options={"max_steps": 2}, processing_class=processor)
    assert any(processor.image_token_id in s.targets[:-1] for s in train_watched(trainer) if s.media)
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


def test_precomputed_references_see_the_images(model, processor, tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.algorithms.preference._CHUNK_BYTES", 1)
    options = {"precompute_ref_log_probs": True}
    trainer = build("DPO", model, PROMPTS, tmp_path, options=options, processing_class=processor)
    assert trainer.train().training_loss == pytest.approx(0.693147, abs=1e-5)


def test_what_cannot_see_is_refused_before_training(model, processor, tmp_path):
    size = len(processor.tokenizer)
    scorer = transformers.AutoModelForSequenceClassification.from_config(
        tiny_model(vocab_size=size, num_labels=1).config
    )
    prompts = [says("A long prompt. " * 40), PROMPTS[0]]
    for method, arguments, complaint in [
        ("SFT", {"model": tiny_model(vocab_size=size)}, "policy model, row 1 has images, which Llama.* cannot see"),
        ("DPO", {"ref_model": tiny_model(vocab_size=size)}, "reference model, row 1 has images"),
        ("Distillation", {"teacher_model": tiny_model(vocab_size=size)}, "teacher model, row 1 has images"),
        ("Reward", {}, "In row 1: A reward model reads only text"),
        ("GRPO", {"reward_funcs": scorer, "reward_processing_classes": processor}, "row 1. A reward model reads only"),
        ("PPO", {}, "A critic reads only text, and row 1"),
    ]:
        with pytest.raises(InputError, match=complaint):
            build(method, arguments.pop("model", model), prompts, tmp_path, processing_class=processor, **arguments)


RELOAD = """
import json, sys, torch, transformers
folder, image = sys.argv[1:]
processor = transformers.AutoProcessor.from_pretrained(folder)
messages = [{"role": "user", "content": [{"type": "image", "path": image}, {"type": "text", "text": "What is it?"}]}]
inputs = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True, return_dict=True)
stops = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
print(json.dumps([inputs["input_ids"][0], torch.as_tensor(inputs["pixel_values"]).tolist(), stops]))
"""


def test_an_adapter_is_saved_with_its_template_and_processor_settings(model, processor, tmp_path):
    (tmp_path / "own.jinja").write_text(processor.chat_template.replace("<|im_start|>", "<|im_start|>Look. "))
    options = {"chat_template_path": str(tmp_path / "own.jinja"), "processor_kwargs": {"do_image_splitting": False}}
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"])
    trainer = build("SFT", model, PROMPTS, tmp_path, options=options | {"learning_rate": 0.05}, peft_config=lora)
    check_sight(trainer, PROMPTS, ALTERED)
    trainer.save_model(folder := tmp_path / "out")

    noise(0).save(tmp_path / "it.png")
    command = [sys.executable, "-c", RELOAD, str(folder), str(tmp_path / "it.png")]
    output = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, stdout=subprocess.PIPE, check=True)
    ids, pixels, stops = json.loads(output.stdout)
    prompt = trainer.chat.prompt(PROMPTS[0])
    assert ids == prompt.tokens.tolist() and "Look." in trainer.chat.decode(ids) and len(pixels[0]) == 1
    assert pixels == prompt.media[0].inputs["pixel_values"].tolist()
    assert trainer.chat.stop_tokens <= set(stops if isinstance(stops, list) else [stops])

    reloaded = peft.PeftModel.from_pretrained(transformers.AutoModelForImageTextToText.from_pretrained(model), folder)
    (scores,) = trainer.learner.forward([Sequence.from_completion(prompt, [5, 6])])
    inputs = served(trainer.processing_class, PROMPTS[0])
    torch.testing.assert_close(scores.logprobs, plain_logprobs(reloaded, inputs, [5, 6]), atol=1e-4, rtol=1e-4)


def test_inspect_shortens_placeholders_and_takes_processor_settings(model, tmp_path, capsys):
    noise(0).save(tmp_path / "it.png")
    (tmp_path / "train.jsonl").write_text(json.dumps({"question": "What?", "answer": "Noise.", "image": "it.png"}))
    words = ["inspect", "--model_name_or_path", model, "--dataset_name", str(tmp_path / "train.jsonl")]
    assert not main([*words, "--processor_kwargs", '{"do_image_splitting": false, "image_seq_len": 9}'])
    shown = "".join(capsys.readouterr().out.split())
    assert shown.count("<image>") == 1 and "<global-img><image>(x9)<fake" in shown and "Noise." in shown
