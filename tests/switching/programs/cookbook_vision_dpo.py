"""In the style of the Hugging Face cookbook's recipe for DPO on SmolVLM (fine_tuning_vlm_dpo_smolvlm_instruct)."""

import os

import torch
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoProcessor, BitsAndBytesConfig, Idefics3ForConditionalGeneration
from trl import DPOConfig, DPOTrainer

source = os.environ["MODEL"]
train, held_out = (
    rows.map(lambda row: {"images": [row["images"][0].convert("RGB")]})
    for rows in load_dataset(os.environ["DATA"], split=["train[:50%]", "test[:50%]"])
)
four_bits = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.bfloat16
)
loading = {"device_map": "auto", "dtype": torch.bfloat16}
model = Idefics3ForConditionalGeneration.from_pretrained(source, quantization_config=four_bits, **loading)
processor = AutoProcessor.from_pretrained(source)

adapter = LoraConfig(
    r=8,
    lora_alpha=8,
    lora_dropout=0.1,
    target_modules=[f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")],
    use_dora=True,
    init_lora_weights="gaussian",
)
# The recipe wraps the model only to count its parameters, and gives the trainer the inner one.
counted = get_peft_model(model, adapter)
counted.print_trainable_parameters()

config = DPOConfig(
    output_dir="out",
    bf16=True,
    gradient_checkpointing=True,
    per_device_train_batch_size=1,
    per_device_eval_batch_size=1,
    gradient_accumulation_steps=32,
    num_train_epochs=2,
    dataset_num_proc=2,
    dataloader_num_workers=2,
    logging_steps=1,
    report_to="tensorboard",
    push_to_hub=False,
    save_strategy="steps",
    save_steps=1,
    save_total_limit=1,
    eval_strategy="steps",
    eval_steps=1,
    use_cpu=True,
)
trainer = DPOTrainer(
    model=model,
    ref_model=None,
    args=config,
    train_dataset=train,
    eval_dataset=held_out,
    peft_config=adapter,
    processing_class=processor,
)
trainer.train()
trainer.save_model(config.output_dir)
del trainer, model, counted

model = Idefics3ForConditionalGeneration.from_pretrained(source, **loading)
model.load_adapter(config.output_dir)
row = held_out[0]
prompt = processor.apply_chat_template(row["prompt"], add_generation_prompt=True)
inputs = processor(text=prompt, images=[row["images"]], return_tensors="pt")
print(processor.batch_decode(model.generate(**inputs, max_new_tokens=4)[:, inputs.input_ids.shape[1] :]))
