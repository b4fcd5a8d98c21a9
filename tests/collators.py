"""Collators and losses in the styles that TRL's users write, with rows for them, and the comparison with TRL."""

import torch
import transformers
from paired import assert_same, build, train
from plain import distance
from tiny import letter_tokenizer

import burnish

WORDS = ["a cat", "it", "the quick fox", "be", "dogs bark", "x", "over there"]
TEXTS = [{"text": f"Answer this {row % 2}: {word}", "weight": row / 3} for row, word in enumerate(WORDS)]
ANSWERED = [{"prompt": f"Answer this {row % 2}: ", "completion": word} for row, word in enumerate(WORDS)]
RAW = {"dataset_kwargs": {"skip_prepare_dataset": True}, "remove_unused_columns": False}
ACCUMULATED = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


def padding_tokenizer(side="right"):
    tokenizer = letter_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = "¿", side
    return tokenizer


def pad(features, side="right"):
    features = [{name: row[name] for name in ("input_ids", "labels")} for row in features]
    return transformers.DataCollatorForSeq2Seq(padding_tokenizer(side))(features)


def mask_prompts(features, side="right"):
    batch = pad(features, side)
    colons = (batch["input_ids"] == letter_tokenizer().convert_tokens_to_ids(":")).int()
    batch["labels"][colons.cumsum(1) - colons == 0] = -100
    return batch


def tokenize_raw(rows):
    texts = [row["text"].upper() + "<|im_end|>" for row in rows]
    batch = padding_tokenizer()(texts, padding=True, return_tensors="pt")
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def with_weights(features):
    return {**pad(features), "weight": torch.tensor([row["weight"] for row in features])}


def token_losses(logits, labels):
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")


def focal(outputs, labels, num_items_in_batch=None):
    losses = token_losses(outputs.logits, labels)
    return ((1 - (-losses).exp()) ** 2 * losses.square()).sum() / num_items_in_batch


def from_logits(model, inputs, count, inherited):
    labels = inputs.pop("labels")
    return token_losses(model(**inputs).logits, labels).mean(1).sum()


def with_loss(library, loss, **attributes):
    """A stand-in for `library` whose trainer overrides `compute_loss`. `loss` is given the inherited one too."""

    class SFTTrainer(library.SFTTrainer):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            for name, value in attributes.items():
                setattr(self, name, value)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            value = loss(model, inputs, num_items_in_batch, super().compute_loss)
            return (value, {"logits": value[None]}) if return_outputs else value

    return type(library.__name__, (), {"SFTTrainer": SFTTrainer, "SFTConfig": library.SFTConfig})


def compare(rows, options, folder, *, loss=None, attributes=(), metrics=(), plain=None, prepare=None, **given):
    """Check that the update is TRL's, and not that of a run without the feature. Returns our logs."""
    import trl  # which the environments of the CUDA tests lack

    runs = []
    for library in (burnish, trl):
        chosen = with_loss(library, loss, **dict(attributes)) if loss else library
        trainer = build(chosen, "SFT", rows, options, folder, **given)
        if prepare:
            prepare(trainer)
        runs.append(train(trainer))
    assert_same(*runs, metrics)
    assert distance(runs[0][0], runs[1][0]) < 1e-4
    kept = {name: options[name] for name in (*ACCUMULATED, "packing", "max_length") if name in options}
    without = [{name: value for name, value in row.items() if name != "weight"} for row in plain or rows]
    same_model = {name: given[name] for name in ("model", "peft_config") if name in given}
    assert distance(train(build(burnish, "SFT", without, kept, folder, **same_model))[0], runs[1][0]) > 1e-2
    return runs[0][1]
