"""In the style of open-r1's src/open_r1/grpo.py, with its callbacks.py and Qwen2.5-1.5B-Instruct recipe."""

import logging
import sys
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import torch
import transformers
import trl
from transformers.trainer_utils import get_last_checkpoint
from trl import GRPOTrainer, ModelConfig, ScriptArguments, TrlParser, get_peft_config


@dataclass
class Training(trl.GRPOConfig):
    benchmarks: list[str] = field(default_factory=list)
    callbacks: list[str] = field(default_factory=list)
    chat_template: str | None = None
    system_prompt: str | None = None
    hub_model_revision: str | None = "main"
    overwrite_hub_revision: bool = False
    push_to_hub_revision: bool = False
    wandb_entity: str | None = None
    wandb_project: str | None = None


@dataclass
class Script(ScriptArguments):
    reward_funcs: list[str] = field(default_factory=lambda: ["accuracy", "length"])
    cosine_max_len: int = 1000


class Publisher(transformers.TrainerCallback):
    def __init__(self, network):
        self.network = network

    def on_save(self, args, state, control, **kwargs):
        if state.is_world_process_zero:
            files = sorted(path.name for path in Path(f"{args.output_dir}/checkpoint-{state.global_step}").iterdir())
            print(args.hub_model_id, args.hub_model_revision, args.system_prompt, args.benchmarks, files)


def accuracy(completions, answer, **kwargs):
    return [float(wanted in turns[0]["content"]) for turns, wanted in zip(completions, answer, strict=True)]


def length_within(limit):
    def length(completions, **kwargs):
        return [1 - len(turns[0]["content"]) / limit for turns in completions]

    return length


script, config, network = TrlParser((Script, Training, ModelConfig)).parse_args_and_config()
transformers.set_seed(config.seed)
logging.basicConfig(handlers=[logging.StreamHandler(sys.stdout)])
log, level = logging.getLogger(__name__), config.get_process_log_level()
log.setLevel(level)
datasets.utils.logging.set_verbosity(level)
transformers.utils.logging.set_verbosity(level)
transformers.utils.logging.enable_default_handler()
transformers.utils.logging.enable_explicit_format()
log.warning(f"rank {config.local_rank} on {config.device}, {config.n_gpu} GPUs, fp16 {config.fp16}")
log.info(f"{network}\n{script}\n{config}")
latest = get_last_checkpoint(config.output_dir) if Path(config.output_dir).is_dir() else None

data = datasets.load_dataset(script.dataset_name, name=script.dataset_config)
system = {"role": "system", "content": "Think, then answer."}
data = data.map(lambda row: {"prompt": [system, {"role": "user", "content": row["question"]}]})
rewards = {"accuracy": accuracy, "length": length_within(script.cosine_max_len)}
config.model_init_kwargs = {
    "revision": network.model_revision,
    "trust_remote_code": config.trust_remote_code,
    "attn_implementation": network.attn_implementation,
    "dtype": network.dtype if network.dtype in ("auto", None) else getattr(torch, network.dtype),
    "use_cache": not config.gradient_checkpointing,
}

trainer = GRPOTrainer(
    model=network.model_name_or_path,
    reward_funcs=[rewards[name] for name in script.reward_funcs],
    args=config,
    train_dataset=data[script.dataset_train_split],
    eval_dataset=None if config.eval_strategy == "no" else data[script.dataset_test_split],
    peft_config=get_peft_config(network),
    callbacks=[{"publish": Publisher}[name](network) for name in config.callbacks],
)
metrics = trainer.train(resume_from_checkpoint=config.resume_from_checkpoint or latest).metrics
metrics["train_samples"] = len(data[script.dataset_train_split])
trainer.log_metrics("train", metrics)
trainer.save_metrics("train", metrics)
trainer.save_state()
trainer.save_model(config.output_dir)

card = {"dataset_name": script.dataset_name, "tags": ["reasoning"]}
if trainer.accelerator.is_main_process:
    trainer.create_model_card(**card)
    trainer.model.config.use_cache = True
    trainer.model.config.save_pretrained(config.output_dir)
if config.do_eval:
    metrics = trainer.evaluate()
    metrics["eval_samples"] = len(data[script.dataset_test_split])
    trainer.log_metrics("eval", metrics)
    trainer.save_metrics("eval", metrics)
if config.push_to_hub:
    trainer.push_to_hub(**card)
