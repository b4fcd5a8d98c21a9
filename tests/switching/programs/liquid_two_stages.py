"""In the style of the Liquid AI cookbook's finetuning/notebooks/sft_with_trl.ipynb."""

import os

import trl
from datasets import load_dataset
from peft import LoraConfig, TaskType, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

os.environ["WANDB_DISABLED"] = "true"
print("version", trl.__version__)

tokenizer = AutoTokenizer.from_pretrained(os.environ["MODEL"])
model = AutoModelForCausalLM.from_pretrained(os.environ["MODEL"], device_map="auto", dtype="bfloat16")
train = load_dataset(os.environ["DATA"], split="train[:6]")
held_out = load_dataset(os.environ["DATA"], split="test[:2]")


def fit(network, folder, **precision):
    config = SFTConfig(
        output_dir=folder,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        learning_rate=5e-5,
        lr_scheduler_type="linear",
        warmup_steps=2,
        logging_steps=1,
        save_strategy="epoch",
        eval_strategy="epoch",
        load_best_model_at_end=True,
        report_to="none",
        use_cpu=True,
        **precision,
    )
    trainer = SFTTrainer(
        model=network, args=config, train_dataset=train, eval_dataset=held_out, processing_class=tokenizer
    )
    trainer.train()
    trainer.save_model()
    print("saved in", config.output_dir)
    return trainer


first = fit(model, "./full", bf16=False)

adapter = LoraConfig(
    task_type=TaskType.CAUSAL_LM,
    inference_mode=False,
    r=8,
    lora_alpha=16,
    lora_dropout=0.1,
    target_modules=["w1", "w2", "w3", "q_proj", "k_proj", "v_proj", "in_proj", "out_proj"],
    bias="none",
    modules_to_save=None,
)
adapted = get_peft_model(model, adapter)
adapted.print_trainable_parameters()
second = fit(adapted, "./lora")

adapted.merge_and_unload().save_pretrained("./merged")
tokenizer.save_pretrained("./merged")
