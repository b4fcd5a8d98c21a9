"""In the style of Arcee's DistillKit, distil_logits.py."""

import os

import torch
from accelerate import Accelerator
from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments
from trl import SFTTrainer

LENGTH, TEMPERATURE, SHARE = 48, 2.0, 0.5
TRAINING = {
    "output_dir": "./out",
    "num_train_epochs": 3,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 8,
    "save_steps": 1000,
    "logging_steps": 1,
    "learning_rate": 2e-5,
    "weight_decay": 0.05,
    "warmup_steps": 0.1,
    "lr_scheduler_type": "cosine",
    "resume_from_checkpoint": None,
    "fp16": False,
    "bf16": True,
    "use_cpu": True,
}

accelerator = Accelerator(cpu=True)
tokenizer = AutoTokenizer.from_pretrained(os.environ["MODEL"])
tokenizer.chat_template = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def encode(rows):
    texts = tokenizer.apply_chat_template(rows["messages"], tokenize=False, add_generation_prompt=True)
    return tokenizer(texts, truncation=True, max_length=LENGTH, padding="max_length")


rows = load_dataset(os.environ["DATA"], split="train").shuffle(seed=42)
data = rows.map(encode, batched=True, remove_columns=rows.column_names).train_test_split(test_size=0.1, seed=0)
teacher = AutoModelForCausalLM.from_pretrained(os.environ["TEACHER"], dtype=torch.bfloat16)
student = AutoModelForCausalLM.from_pretrained(os.environ["MODEL"], dtype=torch.bfloat16)


class Imitator(SFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        batch = {name: value.to(model.device) if hasattr(value, "to") else value for name, value in inputs.items()}
        self.teacher_model = self.teacher_model.to(model.device)
        outputs = getattr(model, "module", model)(**batch)
        with torch.no_grad():
            wanted = getattr(self.teacher_model, "module", self.teacher_model)(**batch).logits
        loss = SHARE * self.divergence(outputs.logits, wanted) + (1 - SHARE) * outputs.loss
        return (loss, outputs) if return_outputs else loss

    def divergence(self, found, wanted):
        found, wanted = (logits.to(self.model.device) / TEMPERATURE for logits in (found, wanted))
        total = torch.nn.functional.kl_div(found.log_softmax(-1), wanted.softmax(-1), reduction="batchmean")
        return total * TEMPERATURE**2 / LENGTH


trainer = Imitator(
    model=student,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
    args=TrainingArguments(**TRAINING),
)
trainer.teacher_model = teacher
trainer = accelerator.prepare(trainer)
trainer.train(resume_from_checkpoint=TRAINING["resume_from_checkpoint"])
trainer.save_model(TRAINING["output_dir"])
