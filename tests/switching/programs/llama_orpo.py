"""In the style of Maxime Labonne's notebook on tuning Llama 3 with ORPO (OrpoLlama-3-8B)."""

import gc
import os

import torch
from datasets import load_dataset
from peft import LoraConfig, PeftModel, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from trl import clone_chat_template
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

source, template = os.environ["MODEL"], os.environ["TEMPLATE"]
four_bits = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.bfloat16
)
adapter = LoraConfig(
    r=16,
    lora_alpha=32,
    lora_dropout=0.05,
    bias="none",
    task_type="CAUSAL_LM",
    target_modules=[f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")],
)
model = AutoModelForCausalLM.from_pretrained(
    source, quantization_config=four_bits, device_map="auto", attn_implementation="eager"
)
model, tokenizer, _ = clone_chat_template(model, AutoTokenizer.from_pretrained(source), template)
tokenizer.pad_token = tokenizer.eos_token
model = prepare_model_for_kbit_training(model)

rows = load_dataset(os.environ["DATA"], split="all").shuffle(seed=42).select(range(17))
rows = rows.map(
    lambda row: {side: tokenizer.apply_chat_template(row[side], tokenize=False) for side in ("chosen", "rejected")}
)
data = rows.train_test_split(test_size=0.01, seed=0)

config = ORPOConfig(
    output_dir="./checkpoints/",
    learning_rate=8e-6,
    beta=0.1,
    lr_scheduler_type="linear",
    max_length=1024,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=4,
    optim="paged_adamw_8bit",
    num_train_epochs=1,
    eval_strategy="steps",
    eval_steps=0.2,
    logging_steps=1,
    warmup_steps=10,
    report_to="none",
    use_cpu=True,
)
trainer = ORPOTrainer(
    model=model,
    args=config,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    peft_config=adapter,
    processing_class=tokenizer,
)
trainer.train()
trainer.save_model("out")
del trainer, model
gc.collect()

model = AutoModelForCausalLM.from_pretrained(source, low_cpu_mem_usage=True, return_dict=True, device_map="auto")
model, tokenizer, _ = clone_chat_template(model, AutoTokenizer.from_pretrained(source), template)
PeftModel.from_pretrained(model, "out").merge_and_unload().save_pretrained("merged")
tokenizer.save_pretrained("merged")
