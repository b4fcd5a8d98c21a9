"""In the style of Google's Gemma guide to text fine-tuning with QLoRA (huggingface_text_finetune_qlora)."""

import os

from datasets import load_dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GenerationConfig, pipeline
from trl import SFTConfig, SFTTrainer

source, precision = os.environ["MODEL"], "bfloat16"


def as_turns(row):
    prompt = [{"role": "system", "content": "Do sums."}, {"role": "user", "content": row["question"]}]
    return {"prompt": prompt, "completion": [{"role": "assistant", "content": row["answer"]}]}


data = load_dataset(os.environ["DATA"])
data = data.map(as_turns, remove_columns=data["train"].column_names)
tokenizer = AutoTokenizer.from_pretrained(source)
config = SFTConfig(
    output_dir="out",
    num_train_epochs=3,
    per_device_train_batch_size=1,
    per_device_eval_batch_size=1,
    optim="adamw_torch_fused",
    logging_steps=1,
    save_strategy="epoch",
    eval_strategy="epoch",
    learning_rate=2e-4,
    fp16=precision == "float16",
    bf16=precision == "bfloat16",
    model_init_kwargs={"dtype": precision},
    lr_scheduler_type="constant",
    push_to_hub=False,
    report_to="tensorboard",
    use_cpu=True,
)
trainer = SFTTrainer(
    model=source,
    args=config,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
    quantization_config=BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=precision,
        bnb_4bit_quant_storage=precision,
    ),
    peft_config=LoraConfig(
        r=16,
        lora_alpha=16,
        lora_dropout=0.05,
        bias="none",
        task_type="CAUSAL_LM",
        modules_to_save=["lm_head", "embed_tokens"],
        ensure_weight_tying=True,
    ),
)
trainer.train()
trainer.save_model()
del trainer

base = AutoModelForCausalLM.from_pretrained(source, low_cpu_mem_usage=True)
PeftModel.from_pretrained(base, config.output_dir).merge_and_unload().save_pretrained("merged", max_shard_size="2GB")
tokenizer.save_pretrained("merged")

merged = AutoModelForCausalLM.from_pretrained("merged", device_map="auto", dtype="auto")
decoding = GenerationConfig.from_pretrained("merged")
decoding.max_new_tokens = 4
text = tokenizer.apply_chat_template(data["test"][0]["prompt"], tokenize=False, add_generation_prompt=True)
print(pipeline("text-generation", model=merged, tokenizer=tokenizer)(text, generation_config=decoding))
