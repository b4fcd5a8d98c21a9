"""In the style of peft's examples/sft/train.py and utils.py, with the options of run_peft.sh."""

from dataclasses import dataclass

import torch
from datasets import DatasetDict, load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, HfArgumentParser, set_seed
from trl import SFTConfig, SFTTrainer

TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NAMED = {"eos_token": "<|im_end|>", "bos_token": "<s>", "pad_token": "<pad>"}
ROLES = [f"<|im_start|>{role}" for role in ("user", "assistant", "system")]


@dataclass
class Network:
    model_name_or_path: str
    lora_r: int = 64
    lora_alpha: int = 16
    lora_dropout: float = 0.1
    lora_target_modules: str = "all-linear"
    use_nested_quant: bool = False
    bnb_4bit_compute_dtype: str = "float16"
    use_reentrant: bool = False


@dataclass
class Corpus:
    dataset_name: str
    splits: str = "train,test"
    append_concat_token: bool = False
    add_special_tokens: bool = False


network, corpus, config = HfArgumentParser((Network, Corpus, SFTConfig)).parse_args_into_dataclasses()
network.max_length = config.max_length
set_seed(config.seed)

four_bits = BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_compute_dtype=getattr(torch, network.bnb_4bit_compute_dtype),
    bnb_4bit_use_double_quant=network.use_nested_quant,
    bnb_4bit_quant_storage=torch.uint8,
)
source = network.model_name_or_path
model = AutoModelForCausalLM.from_pretrained(
    source, quantization_config=four_bits, trust_remote_code=True, attn_implementation="eager", dtype=torch.float32
)
adapter = LoraConfig(
    r=network.lora_r,
    lora_alpha=network.lora_alpha,
    lora_dropout=network.lora_dropout,
    target_modules=network.lora_target_modules,
    bias="none",
    task_type="CAUSAL_LM",
)
tokenizer = AutoTokenizer.from_pretrained(
    source, additional_special_tokens=[*ROLES, *NAMED.values()], trust_remote_code=True, **NAMED
)
tokenizer.chat_template = TEMPLATE
model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8)

model.config.use_cache = not config.gradient_checkpointing
config.gradient_checkpointing = bool(config.gradient_checkpointing)
if config.gradient_checkpointing:
    config.gradient_checkpointing_kwargs = {"use_reentrant": network.use_reentrant}
config.dataset_kwargs = {name: getattr(corpus, name) for name in ("append_concat_token", "add_special_tokens")}

data = DatasetDict({split: load_dataset(corpus.dataset_name, split=split) for split in corpus.splits.split(",")})
data = data.map(
    lambda rows: {"content": [tokenizer.apply_chat_template(chat, tokenize=False) for chat in rows["messages"]]},
    batched=True,
    remove_columns=data["train"].column_names,
)

trainer = SFTTrainer(
    model=model,
    processing_class=tokenizer,
    args=config,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    peft_config=adapter,
)
trainer.accelerator.print(f"{trainer.model}")
if hasattr(trainer.model, "print_healthcheck"):
    trainer.model.print_healthcheck()
trainer.train(resume_from_checkpoint=config.resume_from_checkpoint)
if trainer.is_fsdp_enabled:
    trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
trainer.save_model()
