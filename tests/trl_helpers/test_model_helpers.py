"""The helpers that copy or change a model lead to TRL's model, and to its update."""

import logging
import warnings

import paired
import pytest
import torch
import trl
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig
from plain import distance
from tiny import letter_tokenizer, tiny_model

import burnish
from burnish import InputError
from burnish.runtime.logs import log
from burnish.trainer import disable_dropout_in_model

pytestmark = pytest.mark.filterwarnings("ignore:The `create_reference_model` function")
CHATS = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": q * 2}]} for q in "abc"]
PAIRS = [{"prompt": f"{n} is", "chosen": " odd", "rejected": " even"} for n in (1, 3, 5, 7, 9, 11)]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    source, folder = letter_tokenizer(), tmp_path_factory.mktemp("source")
    source.add_special_tokens({"eos_token": "<end>", "extra_special_tokens": ["<turn>"]})
    source.chat_template = source.chat_template.replace("<|im_start|>", "<turn>").replace("<|im_end|>\n", "<end>")
    source.save_pretrained(folder)
    return str(folder)


def cloned(library, source, *arguments):
    tokenizer = letter_tokenizer()
    tokenizer.chat_template, tokenizer.pad_token = None, "¿"
    return library.clone_chat_template(paired.lettered(), tokenizer, source, *arguments)


@pytest.mark.parametrize("multiple", [64, None])
def test_a_cloned_template_gives_trls_model_and_update(chat_model, multiple, tmp_path):
    facts, runs = [], []
    for library in (burnish, trl):
        model, tokenizer, added = cloned(library, chat_model, multiple)
        stops = model.config.eos_token_id, model.generation_config.eos_token_id, tokenizer.special_tokens_map
        facts.append((added, tokenizer.get_vocab(), tokenizer.chat_template, stops, model.config.vocab_size))
        runs.append(paired.run(library, "SFT", CHATS, {}, tmp_path, model=model, processing_class=tokenizer))
    assert facts[0] == facts[1] and len(facts[0][0]) == (25 if multiple else 2)
    assert distance(runs[0][0], runs[1][0]) < 1e-4


def test_an_adapter_on_a_cloned_template_reloads(chat_model, tmp_path):
    paired.lettered().save_pretrained(tmp_path / "base")
    model = type(paired.lettered()).from_pretrained(tmp_path / "base")
    model, tokenizer, added = burnish.clone_chat_template(model, letter_tokenizer(), chat_model)
    args = burnish.SFTConfig(str(tmp_path / "out"), **paired.OPTIONS)
    trainer = burnish.SFTTrainer(model, args, train_dataset=CHATS, processing_class=tokenizer, peft_config=LoraConfig())
    trainer.train()
    trainer.save_model()
    ids = torch.tensor([[5, *added[:2], 6]])
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded(ids).logits, trainer.model.eval()(ids).logits)


def test_a_source_without_a_template_changes_nothing(tmp_path):
    bare, tokenizer = letter_tokenizer(), letter_tokenizer()
    bare.chat_template = None
    bare.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="Name a chat model"):
        burnish.clone_chat_template(paired.lettered(), tokenizer, str(tmp_path))
    assert tokenizer.chat_template


def test_a_reference_gives_trls_update(tmp_path):
    def update(library, *arguments):
        model = paired.lettered()
        reference = library.create_reference_model(model, *arguments)
        assert not reference.training
        tokenizer = letter_tokenizer()
        tokenizer.pad_token = "¿"
        args = library.DPOConfig(str(tmp_path), **paired.OPTIONS)
        trainer = library.DPOTrainer(model, reference, args, None, Dataset.from_list(PAIRS), processing_class=tokenizer)
        return paired.train(trainer)[0]

    whole, shared = update(burnish), update(burnish, 1)
    assert distance(whole, update(trl)) < 1e-4 and distance(shared, update(trl, 1)) < 1e-4
    assert distance(shared, whole) > 0.1


@pytest.mark.parametrize(("architecture", "pattern"), [("llama", None), ("gpt2", None), ("gpt2", "h.{layer}.mlp")])
def test_shared_layers_are_trls(architecture, pattern):
    def sharing(library):
        model = tiny_model(architecture)
        reference = library.create_reference_model(model, 1, pattern)
        pairs = zip(model.parameters(), reference.parameters(), strict=True)
        return [(ours.requires_grad, ours.data_ptr() == its.data_ptr()) for ours, its in pairs]

    assert sharing(burnish) == sharing(trl)
    with pytest.raises(InputError, match="num_shared_layers=2"):
        burnish.create_reference_model(tiny_model(architecture), 2, pattern)


def test_dropout_is_disabled():
    model, ids = tiny_model("gpt2", resid_pdrop=0.5).train(), torch.arange(8)[None]
    disable_dropout_in_model(model)
    torch.testing.assert_close(model(ids).logits, model.eval()(ids).logits)


def test_a_quiet_script_keeps_burnishs_warnings(monkeypatch, caplog):
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    with caplog.at_level(logging.INFO), caplog.at_level(logging.INFO, "burnish"):
        burnish.init_zero_verbose()
        log.info("notice")
        log.warning("warning")
        logging.getLogger("another").warning("chatter")
    assert caplog.messages == ["warning"]
    assert warnings.formatwarning("Old.", FutureWarning, "file.py", 3) == "FutureWarning: Old.\n"
