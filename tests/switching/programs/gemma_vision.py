"""In the style of huggingface-gemma-recipes' notebooks/fine_tune_gemma3n_on_t4.ipynb."""

import io
import os

import torch
from datasets import load_dataset
from peft import LoraConfig
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer


def text(words):
    return {"type": "text", "text": words}


def as_chats(rows):
    chats = [
        [
            {"role": "system", "content": [text("You count things.")]},
            {"role": "user", "content": [{"type": "image", "image": picture.convert("RGB")}, text("How many?")]},
            {"role": "assistant", "content": [text(str(label))]},
        ]
        for picture, label in zip(rows["image"], rows["label"], strict=True)
    ]
    return {"messages": chats}


def pictures(chat):
    found = [part["image"] for turn in chat for part in turn["content"] if part.get("image") is not None]
    return [(Image.open(io.BytesIO(one["bytes"])) if isinstance(one, dict) else one).convert("RGB") for one in found]


def collate(rows):
    chats = [row["messages"] for row in rows]
    texts = [processor.apply_chat_template(chat, tokenize=False, add_generation_prompt=False).strip() for chat in chats]
    batch = processor(text=texts, images=list(map(pictures, chats)), return_tensors="pt", padding=True)
    unscored = torch.tensor([processor.tokenizer.pad_token_id, processor.image_token_id])
    batch["labels"] = batch["input_ids"].masked_fill(torch.isin(batch["input_ids"], unscored), -100)
    return batch


data = load_dataset(os.environ["DATA"]).map(as_chats, batched=True, batch_size=4)
model = AutoModelForImageTextToText.from_pretrained(os.environ["MODEL"], dtype=torch.bfloat16)
processor = AutoProcessor.from_pretrained(os.environ["MODEL"])
processor.tokenizer.padding_side = "right"

adapter = LoraConfig(
    task_type="CAUSAL_LM",
    target_modules="all-linear",
    r=16,
    lora_alpha=32,
    lora_dropout=0.05,
    bias="none",
    use_rslora=False,
    use_dora=False,
    modules_to_save=None,
)
config = SFTConfig(
    output_dir="out",
    eval_strategy="no",
    per_device_train_batch_size=1,
    per_device_eval_batch_size=8,
    gradient_accumulation_steps=8,
    gradient_checkpointing=True,
    learning_rate=1e-5,
    num_train_epochs=1.0,
    logging_steps=1,
    save_steps=100,
    bf16=True,
    report_to=[],
    run_name="counting",
    dataset_kwargs={"skip_prepare_dataset": True},
    remove_unused_columns=False,
    max_length=None,
    use_cpu=True,
)
SFTTrainer(
    model=model,
    args=config,
    data_collator=collate,
    train_dataset=data["train"],
    eval_dataset=None if config.eval_strategy == "no" else data["test"],
    processing_class=processor,
    peft_config=adapter,
).train()
