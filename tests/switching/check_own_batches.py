"""Collators and losses of one's own on several ranks, on other kinds of model, and with audio."""

import os

import numpy as np
import pytest
import torch
import transformers
import trl
from collators import ANSWERED, TEXTS, compare, focal, from_logits, mask_prompts, pad, with_loss
from paired import OPTIONS, assert_same, build, run
from plain import distance, flat_weights
from ranks import on_ranks
from tiny import letter_tokenizer, save_lettered, tiny_model
from trainers.test_collators import PLAIN, skip_positions
from trainers.test_own_loss import reads_padding, reads_states, squared

import burnish

CASES = {
    "collator": (burnish, {"data_collator": mask_prompts}),
    "padded": (burnish, {"data_collator": skip_positions}),
    "function": (burnish, {"compute_loss_func": focal}),
    **{loss.__name__: (with_loss(burnish, loss), {}) for loss in (squared, from_logits, reads_padding, reads_states)},
}


@pytest.mark.parametrize("parallel", [{}, {"fsdp": "full_shard"}, {"tensor_parallel_size": 2}])
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_the_update_of_twice_the_accumulation(case, parallel, tmp_path):
    """The last step has one batch, so that a rank has no work."""
    folder, (library, given) = save_lettered(tmp_path / "model"), CASES[case]
    rows = [*PLAIN, *PLAIN[:3]]

    def update(size, options):
        def work():
            trainer = library.SFTTrainer(folder, args(), train_dataset=rows, **given)
            trainer.train()
            trainer.save_model()
            return trainer.evaluate(rows)["eval_loss"]

        def args():
            shared = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "learning_rate": 0.002}
            return burnish.SFTConfig(str(tmp_path / str(size)), **OPTIONS | shared | options)

        losses = on_ranks(size, work)
        trained, start = map(transformers.AutoModelForCausalLM.from_pretrained, (tmp_path / str(size), folder))
        return flat_weights(trained) - flat_weights(start), losses

    expected, [loss] = update(1, {"gradient_accumulation_steps": 2})
    found, losses = update(2, parallel | {"gradient_accumulation_steps": parallel.get("tensor_parallel_size", 1)})
    assert distance(found, expected) < 1e-4
    assert losses == pytest.approx([loss] * 2, rel=1e-4)


def test_ranks_train_each_row_once_although_their_collators_draw_differently(tmp_path):
    def work():
        generator, trained = np.random.default_rng(int(os.environ["RANK"])), []

        def crop(rows):
            return pad([{name: row[name][:n] for name in row} for row in rows for n in [generator.integers(4, 40)]])

        rows = [{"input_ids": [10 + row] + [50] * 40} for row in range(8)]
        trainer = build(burnish, "SFT", rows, {"per_device_train_batch_size": 4}, tmp_path, data_collator=crop)
        embeddings = trainer.model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, given: trained.extend(given[0][given[0] < 50].tolist()))
        trainer.train()
        return trained

    assert sorted(token for share in on_ranks(2, work) for token in share) == list(range(10, 18))


def test_a_loss_can_gather_its_figures_in_a_step_that_leaves_a_rank_without_a_batch(tmp_path):
    class Mine(burnish.SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = model(**inputs).loss
            self._metrics["train"]["ranks"].append(len(self.accelerator.gather_for_metrics(loss.detach())))
            return loss

    library = type("burnish", (), {"SFTTrainer": Mine, "SFTConfig": burnish.SFTConfig})
    for logs in on_ranks(2, lambda: run(library, "SFT", ANSWERED[:6], {"per_device_train_batch_size": 2}, tmp_path)[1]):
        assert [entry["ranks"] for entry in logs] == [2, 2]


@pytest.mark.parametrize("architecture", ["gemma2", "gpt2", "lfm2", "qwen3_next"])
@pytest.mark.parametrize("loss", [from_logits, reads_states])
def test_other_architectures_give_trls_update(architecture, loss, tmp_path):
    model = tiny_model(architecture, vocab_size=len(letter_tokenizer()), eos_token_id=0)
    model.config._attn_implementation = "eager"  # which alone applies a soft cap
    options = {"learning_rate": 0.002, "router_aux_loss_coef": 0.0}
    compare(ANSWERED, options, tmp_path, loss=loss, model=model)


@pytest.mark.parametrize("loss", [squared, None])
def test_the_routers_loss_is_trls_on_a_padded_batch(loss, tmp_path):
    model = tiny_model("qwen3_moe", vocab_size=len(letter_tokenizer()), eos_token_id=0, router_aux_loss_coef=0.5)
    given = {} if loss else {"data_collator": skip_positions}
    compare(PLAIN, {"router_aux_loss_coef": 0.5}, tmp_path, loss=loss, model=model, metrics=["aux_loss"], **given)


def test_audio_reaches_the_model_on_the_padded_batch(tmp_path, caplog):
    size = len(letter_tokenizer())
    text = {"model_type": "qwen2", "vocab_size": size, "hidden_size": 32, "intermediate_size": 48, "eos_token_id": 0}
    text |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    audio = {"num_mel_bins": 4, "d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2}
    audio |= {"encoder_ffn_dim": 16, "max_source_positions": 4}
    torch.manual_seed(0)
    config = transformers.Qwen2AudioConfig(text_config=text, audio_config=audio, audio_token_index=1)
    model = transformers.Qwen2AudioForConditionalGeneration(config)

    def listen(rows):
        ids = [[1, 1, *letter_tokenizer()(row["text"] + "<|im_end|>").input_ids] for row in rows]
        batch = dict(pad([{"input_ids": each, "labels": [-100, -100, *each[2:]]} for each in ids]))
        sounds = torch.stack([torch.arange(32.0).view(4, 8).mul(row["weight"]).sin() for row in rows])
        return batch | {"input_features": sounds, "feature_attention_mask": torch.ones(len(rows), 8, dtype=torch.long)}

    options = {"dataset_kwargs": {"skip_prepare_dataset": True}, "remove_unused_columns": False}
    ours, theirs = (
        run(each, "SFT", TEXTS, options, tmp_path, model=model, data_collator=listen) for each in (burnish, trl)
    )
    assert_same(ours, theirs)
    assert distance(ours[0], theirs[0]) < 1e-4
    assert "'input_features'" in caplog.text
