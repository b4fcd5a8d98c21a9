"""In the style of TRL's examples/scripts/reward_modeling.py, in the version that tokenizes its own pairs."""

import os

from datasets import load_dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, HfArgumentParser
from trl import ModelConfig, RewardConfig, RewardTrainer, get_peft_config, get_quantization_config

config, network = HfArgumentParser((RewardConfig, ModelConfig)).parse_args_into_dataclasses()
config.gradient_checkpointing_kwargs = {"use_reentrant": False}

tokenizer = AutoTokenizer.from_pretrained(network.model_name_or_path, use_fast=True)
model = AutoModelForSequenceClassification.from_pretrained(
    network.model_name_or_path,
    num_labels=1,
    revision=network.model_revision,
    trust_remote_code=config.trust_remote_code,
    device_map=None,
    quantization_config=get_quantization_config(network),
)


def encode(rows):
    columns = {}
    for side in ("chosen", "rejected"):
        encoded = tokenizer(rows[side])
        columns |= {f"{side}_ids": encoded["input_ids"], f"attention_mask_{side}": encoded["attention_mask"]}
    return columns


data = load_dataset(os.environ["DATA"]).map(encode, batched=True)
data = data.filter(lambda row: max(len(row["chosen_ids"]), len(row["rejected_ids"])) <= config.max_length)
trainer = RewardTrainer(
    model=model,
    processing_class=tokenizer,
    args=config,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    peft_config=get_peft_config(network),
)
trainer.train()
trainer.save_model(config.output_dir)
