"""A model that peft has wrapped before, given to a trainer without its wrapper and with a `peft_config`."""

import peft
import pytest
import torch
import trl
from paired import build, lettered, train
from plain import distance
from trainers.test_dpo import ROWS

import burnish

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PLAIN = {"r": 2, "target_modules": ["q_proj", "v_proj"]}
KINDS = {
    "lora_B": {"use_dora": True},
    "lora_embedding_A": {"target_modules": ["embed_tokens"]},
    "modules_to_save": {"modules_to_save": ["norm"]},
    "trainable_tokens_delta": {"trainable_token_indices": [3, 4]},
}


def injected(**options):
    return peft.get_peft_model(lettered(), peft.LoraConfig(**PLAIN | options)).get_base_model()


def trainer_of(model, folder, library=burnish, **options):
    given = {"model": model, "peft_config": peft.LoraConfig(**PLAIN | options)}
    return build(library, "DPO", ROWS, {"learning_rate": 0.1}, folder, **given)


def test_the_update_is_trls(tmp_path):
    ours, theirs = (trainer_of(injected(use_dora=True), tmp_path, each, use_dora=True) for each in (burnish, trl))
    theirs.model.load_state_dict(ours.model.state_dict())  # one random start
    assert distance(train(ours)[0], train(theirs)[0]) < 1e-4


@pytest.mark.parametrize("weights", KINDS)
def test_an_untrained_adapter_leaves_nothing_behind_and_a_trained_one_is_refused(weights, tmp_path):
    model, other = injected(**KINDS[weights]), {"r": 4, "target_modules": ["k_proj"]}
    found, expected = (trainer_of(each, tmp_path, **other).model for each in (model, lettered()))
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)

    next(p for name, p in model.named_parameters() if weights in name).data[0] += 1e-3
    with pytest.raises(burnish.InputError, match="already has an adapter, whose weights in model"):
        trainer_of(model, tmp_path)


def test_an_adapter_that_transformers_added_is_replaced_and_saved(tmp_path):
    model = lettered()
    model.add_adapter(peft.LoraConfig(**PLAIN))
    trainer = trainer_of(model, tmp_path, r=4)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    loaded, tokens = peft.PeftModel.from_pretrained(lettered(), tmp_path / "saved"), torch.tensor([[3, 4, 5]])
    torch.testing.assert_close(loaded(tokens).logits, trainer.model(tokens).logits)
    assert not torch.equal(loaded(tokens).logits, lettered()(tokens).logits)


def test_a_wrapper_and_an_adapter_that_has_changed_the_base_are_refused(tmp_path):
    for model in (peft.get_peft_model(lettered(), peft.LoraConfig(**PLAIN)), injected(init_lora_weights="pissa")):
        with pytest.raises(burnish.InputError, match="already has an adapter"):
            trainer_of(model, tmp_path)
