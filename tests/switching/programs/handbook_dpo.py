"""In the style of the alignment handbook's scripts/dpo.py, with its zephyr-7b-beta/dpo/config_full.yaml."""

import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl
from transformers.trainer_utils import get_last_checkpoint
from trl import DPOTrainer, ModelConfig, TrlParser, get_peft_config, get_quantization_config


@dataclass
class Script(trl.ScriptArguments):
    dataset_mixture: dict[str, Any] | None = None

    def __post_init__(self):
        if self.dataset_name is None and self.dataset_mixture is None:
            raise ValueError("No data was named.")


@dataclass
class Training(trl.DPOConfig):
    chat_template: str | None = None


script, config, network = TrlParser((Script, Training, ModelConfig)).parse_args_and_config()
transformers.set_seed(config.seed)
logging.basicConfig(handlers=[logging.StreamHandler(sys.stdout)])
log, level = logging.getLogger(__name__), config.get_process_log_level()
log.setLevel(level)
datasets.utils.logging.set_verbosity(level)
transformers.utils.logging.set_verbosity(level)
transformers.utils.logging.enable_default_handler()
transformers.utils.logging.enable_explicit_format()
log.info(f"{network}\n{script}\n{config}")
latest = get_last_checkpoint(config.output_dir) if Path(config.output_dir).is_dir() else None
origin = {"revision": network.model_revision, "trust_remote_code": config.trust_remote_code}


def load_model():
    return transformers.AutoModelForCausalLM.from_pretrained(
        network.model_name_or_path,
        dtype=network.dtype if network.dtype in ("auto", None) else getattr(torch, network.dtype),
        attn_implementation=network.attn_implementation,
        use_cache=not config.gradient_checkpointing,
        quantization_config=get_quantization_config(network),
        **origin,
    )


model, reference = load_model(), load_model()
tokenizer = transformers.AutoTokenizer.from_pretrained(network.model_name_or_path, **origin)
tokenizer.chat_template = config.chat_template or tokenizer.chat_template
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
if script.ignore_bias_buffers:
    model._ddp_params_and_buffers_to_ignore = [name for name, held in model.named_buffers() if held.dtype == torch.bool]

mixture = script.dataset_mixture
parts = [datasets.load_dataset(p["id"], split=p["split"]).select_columns(p["columns"]) for p in mixture["datasets"]]
data = datasets.concatenate_datasets(parts).train_test_split(mixture["test_split_size"], seed=mixture["seed"])
evaluates = config.eval_strategy != "no"

trainer = DPOTrainer(
    model,
    reference,
    args=config,
    train_dataset=data[script.dataset_train_split],
    eval_dataset=data[script.dataset_test_split] if evaluates else None,
    processing_class=tokenizer,
    peft_config=get_peft_config(network),
)
metrics = trainer.train(resume_from_checkpoint=config.resume_from_checkpoint or latest).metrics
metrics["train_samples"] = len(data[script.dataset_train_split])
trainer.log_metrics("train", metrics)
trainer.save_metrics("train", metrics)
trainer.save_state()
if evaluates:
    metrics = trainer.evaluate()
    trainer.log_metrics("eval", metrics)
    trainer.save_metrics("eval", metrics)
trainer.save_model(config.output_dir)
if config.push_to_hub:
    trainer.push_to_hub(dataset_name=script.dataset_name)
