"""Tokenizers that break post-training tools, taken through the trainers."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from tiny import GPT2, INST, save_tiny, tiny_model

from burnish import InputError

CUSTOM_TOKENIZER = """
from transformers import GPT2Tokenizer

class OwnTokenizer(GPT2Tokenizer):
    pass
"""


@pytest.fixture(scope="module")
def padless(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("padless"), GPT2, "gpt2")


def test_without_a_pad_token_the_loss_is_the_unpadded_one(sft, grpo, padless):
    texts = ["one", "one two three four"]
    trainer = sft({"model": padless, "train_dataset": [{"text": text} for text in texts]}, max_steps=1)
    model = transformers.AutoModelForCausalLM.from_pretrained(padless)
    tokenizer = transformers.AutoTokenizer.from_pretrained(padless)
    rows = [torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]]) for text in texts]
    expected = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows) / 5
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)
    online = grpo({"model": padless})
    assert online.train().global_step == 2
    for trained in (trainer, online):
        assert len(trained.processing_class) == trained.model.config.vocab_size == len(tokenizer)


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_a_missing_eos_comes_from_the_model_or_is_an_error(request, method):
    def build(eos_token_id):
        tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
        tokenizer.eos_token = None
        model = tiny_model(vocab_size=len(tokenizer), eos_token_id=eos_token_id)
        model.name_or_path = model.config.name_or_path = "my/model"
        return request.getfixturevalue(method)({"model": model, "processing_class": tokenizer}, max_steps=1)

    trainer = build(7)
    assert trainer.chat.eos_token_id == 7
    assert trainer.train().global_step == 1
    with pytest.raises(ValueError, match=r"my/model.*eos"):
        build(None)


def test_the_templates_stop_is_saved_when_eos_is_another_token(sft):
    chat = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]
    trainer = sft({"train_dataset": [{"messages": chat}]}, eos_token="<|endoftext|>", assistant_only_loss=True)
    trainer.save_model()
    assert {0, 2} <= set(transformers.GenerationConfig.from_pretrained(trainer.args.output_dir).eos_token_id)


@pytest.mark.parametrize(
    ("method", "consent"),
    [("sft", {"trust_remote_code": True}), ("grpo", {"model_init_kwargs": {"trust_remote_code": True}})],
)
def test_a_custom_tokenizer_needs_consent_and_warns_once(request, method, consent, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = Path(save_tiny(tmp_path / "custom", INST))
    (folder / "own.py").write_text(CUSTOM_TOKENIZER)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    build = request.getfixturevalue(method)
    with pytest.raises(InputError, match="trust_remote_code"):
        build({"model": str(folder)})
    trainer = build({"model": str(folder)}, max_steps=1, **consent)
    trainer.train()
    assert type(trainer.processing_class).__name__ == "OwnTokenizer"
    assert caplog.text.count("trust_remote_code is on") == 1
