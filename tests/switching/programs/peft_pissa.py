"""In the style of peft's examples/pissa_finetuning/pissa_finetuning.py."""

import copy
from dataclasses import dataclass, field

import torch
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser
from trl import SFTConfig, SFTTrainer


@dataclass
class Options(SFTConfig):
    base_model_name_or_path: str | None = None
    init_lora_weights: str = "gaussian"
    lora_r: int = 16
    lora_alpha: int = 16
    lora_dropout: float = 0.0
    merge_and_save: bool = False
    do_train: bool = True
    data_path: str | None = None
    dataset_split: str = "train"
    dataset_field: list[str] = field(default=None)
    max_length: int = 512


(options,) = HfArgumentParser(Options).parse_args_into_dataclasses()
print(options)
out = options.output_dir

base = AutoModelForCausalLM.from_pretrained(options.base_model_name_or_path, dtype=torch.bfloat16, device_map="auto")
tokenizer = AutoTokenizer.from_pretrained(options.base_model_name_or_path)
tokenizer.pad_token_id = tokenizer.eos_token_id
adapter = LoraConfig(
    r=options.lora_r,
    lora_alpha=options.lora_alpha,
    lora_dropout=options.lora_dropout,
    init_lora_weights=options.init_lora_weights,
    target_modules=[f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")],
    bias="none",
    task_type="CAUSAL_LM",
)
model = get_peft_model(base, adapter)

untrained = copy.deepcopy(model)
untrained.peft_config["default"].init_lora_weights = True
untrained.save_pretrained(f"{out}/pissa_init")
untrained.unload().save_pretrained(out)
tokenizer.save_pretrained(out)
print(model)
model.print_trainable_parameters()

if options.do_train:
    asked, answered = options.dataset_field
    rows = load_dataset(options.data_path, split=options.dataset_split)
    rows = rows.map(lambda row: {"text": f"Q: {row[asked]}\nA: {row[answered]}"})
    trainer = SFTTrainer(model=model, args=options, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_state()
    model.save_pretrained(f"{out}/pissa_ft")
    if options.merge_and_save:
        model.merge_and_unload().save_pretrained(f"{out}/pissa_merged")
        tokenizer.save_pretrained(f"{out}/pissa_merged")
