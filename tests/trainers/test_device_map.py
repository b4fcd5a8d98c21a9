"""A model that `device_map` has spread is gathered. Here the CPU and the disk stand for two GPUs."""

import peft
import pytest
import torch
import transformers
from tiny import save_lettered

from burnish import InputError
from burnish.model import device_map

ROWS = [{"text": "abcdefgh"[n:] * 2} for n in range(4)]
PLACES = {"model.embed_tokens": "disk", "model.layers.0": "disk", "lm_head": "disk"}
PLACES |= dict.fromkeys(("model.layers.1", "model.norm", "model.rotary_emb"), "cpu")


@pytest.fixture
def load(tmp_path):
    folder = save_lettered(tmp_path / "tied", tie_word_embeddings=True)
    return lambda **options: transformers.AutoModelForCausalLM.from_pretrained(
        folder, offload_folder=tmp_path / "offloaded", **options
    )


def weights_after(sft, model, **options):
    trainer = sft({"model": model, "train_dataset": ROWS}, max_steps=2, optim="sgd", learning_rate=0.1, **options)
    trainer.train()
    trainer.save_model()
    return dict(trainer.model.named_parameters())


def test_a_spread_model_and_a_name_with_a_device_map_train_as_a_whole_model(sft, load):
    spread, whole = load(device_map=PLACES), load()
    assert spread.lm_head.weight.is_meta
    expected = weights_after(sft, whole)
    by_name = weights_after(sft, whole.name_or_path, model_init_kwargs={"device_map": PLACES})
    for found in (weights_after(sft, spread), by_name):
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert spread.lm_head.weight is spread.model.embed_tokens.weight
    assert not any("forward" in vars(module) for module in spread.modules())


def test_a_spread_model_under_an_adapter_is_gathered(sft, load):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], layers_to_transform=[1])
    models = []
    for options in ({"device_map": PLACES}, {}):
        base = load(**options)
        torch.manual_seed(0)
        models.append(peft.get_peft_model(base, config))
    torch.testing.assert_close(*(weights_after(sft, model) for model in models), atol=0, rtol=0)


def test_one_that_does_not_fit_is_left_as_it_is_and_told_how_to_shard(sft, load, monkeypatch):
    model = load(device_map=PLACES)
    monkeypatch.setattr(device_map, "free_memory", lambda _: 100)
    with pytest.raises(InputError, match=r'does not fit on cpu.*fsdp="full_shard".*torchrun'):
        sft({"model": model, "train_dataset": ROWS})
    assert model.hf_device_map == PLACES
