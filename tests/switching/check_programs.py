"""Programs in the style of public ones train and save under TRL, and again with only their imports changed."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import datasets
import peft
import pytest
import torch
import transformers
from pictured import noise, save_seeing, small_processor
from tiny import BASE, INST, save_tiny, tiny_model
from vision import SEEING

FOLDER = Path(__file__).parent / "programs"
# On some CPUs, bitsandbytes evaluates only layers that are a whole number of its blocks wide.
WIDE = {"hidden_size": 64, "intermediate_size": 64}


class Program(NamedTuple):
    model: str
    data: str
    rows: int
    saved: str = "out"
    arguments: str = ""
    quantized: bool = False
    prints: str = ""


PROGRAMS = {
    "peft_sft": Program(
        "base",
        "chats",
        32,
        quantized=True,
        arguments="""--model_name_or_path {model} --dataset_name data --output_dir out --use_cpu --seed 100
        --add_special_tokens False --append_concat_token False --splits train,test --max_length 64 --num_train_epochs 2
        --logging_steps 1 --log_level info --logging_strategy steps --eval_strategy epoch --save_strategy epoch
        --hub_private_repo True --hub_strategy every_save --bf16 True --packing True --learning_rate 1e-4
        --lr_scheduler_type cosine --weight_decay 1e-4 --warmup_steps 0.0 --max_grad_norm 1.0
        --per_device_train_batch_size 8 --per_device_eval_batch_size 8 --gradient_accumulation_steps 8
        --gradient_checkpointing True --use_reentrant True --dataset_text_field content --lora_r 8 --lora_alpha 16
        --lora_dropout 0.1 --lora_target_modules all-linear --use_nested_quant True --bnb_4bit_compute_dtype bfloat16
        """,
    ),
    "peft_pissa": Program(
        "base",
        "sums",
        16,
        saved="out out/pissa_merged",
        arguments="""--base_model_name_or_path {model} --data_path data --dataset_field question answer --output_dir out
        --use_cpu --init_lora_weights pissa --merge_and_save --logging_steps 1 --num_train_epochs 1""",
    ),
    "gemma_text": Program("gemma3_text", "sums", 2, saved="out merged", quantized=True),
    "gemma_vision": Program("seeing", "counts", 16, saved="out/checkpoint-2"),
    "liquid_two_stages": Program("lfm2", "chats", 6, saved="full lora merged"),
    "distillkit_logits": Program("llama", "chats", 9),
    "handbook_dpo": Program(
        "llama", "chat_pairs", 32, arguments="--config {folder}/handbook_dpo.yaml --model_name_or_path {model}"
    ),
    "cookbook_vision_dpo": Program("seeing", "picture_pairs", 8, quantized=True),
    "llama_orpo": Program("base", "chat_pairs", 16, saved="out merged", quantized=True),
    "trl_reward": Program(
        "scoring",
        "text_pairs",
        128,
        arguments="""--model_name_or_path={model} --output_dir=out --use_cpu --per_device_train_batch_size=64
        --num_train_epochs=2 --gradient_accumulation_steps=16 --gradient_checkpointing=True --learning_rate=1.41e-5
        --report_to=none --remove_unused_columns=False --optim=adamw_torch --logging_steps=1 --eval_strategy=steps
        --max_length=512""",
    ),
    "open_r1_grpo": Program(
        "qwen3",
        "sums",
        32,
        arguments="--config {folder}/open_r1_grpo.yaml --model_name_or_path {model} --dataset_name data",
    ),
    "trl_agent": Program(
        "calling",
        "sums",
        4,
        prints="tool results: ['[(2,)]']",
        arguments="""--model_name_or_path {model} --dataset_name data --output_dir out --use_cpu --report_to none
        --max_completion_length 96 --log_completions True --max_steps 2 --logging_steps 1""",
    ),
}


def make_row(kind, n):
    question, right, wrong = f"What is {n} and {n * n}?", f"{n + n * n}", "I cannot say" + " at all" * (n % 3)
    if kind == "sums":
        return {"question": question, "answer": right}
    if kind == "counts":
        return {"image": noise(n), "label": n}
    if kind == "text_pairs":
        return {"chosen": f"{question} {right}", "rejected": f"{question} {wrong}"}
    if kind == "picture_pairs":
        asked = [{"type": "image", "text": None}, {"type": "text", "text": question}]
        row = {"images": [noise(n)], "prompt": [{"role": "user", "content": asked}]}
        sides = {"chosen": right, "rejected": wrong}.items()
        return row | {side: [{"role": "assistant", "content": [{"type": "text", "text": t}]}] for side, t in sides}
    good, bad = ([{"role": "user", "content": question}, {"role": "assistant", "content": t}] for t in (right, wrong))
    return {"messages": good} if kind == "chats" else {"prompt": question, "chosen": good, "rejected": bad}


def save_calling(folder):
    """Save a model with Qwen3's chat template, taught to call the agent program's tool in one of two ways."""

    def ask(sql: str) -> str:
        """
        Read from the table of sums.

        Args:
            sql: The query.

        Returns:
            Its rows.
        """

    tokenizer = transformers.AutoTokenizer.from_pretrained(INST)
    tokenizer.add_tokens([f"<{slash}{tag}>" for tag in ("tool_call", "tool_response", "think") for slash in ("", "/")])
    tokenizer.chat_template = (
        Path(importlib.util.find_spec("trl").origin).parent / "chat_templates/qwen3.jinja"
    ).read_text()
    options = {"eos_token_id": tokenizer.eos_token_id, "initializer_range": 0.02, "tie_word_embeddings": True}
    model = tiny_model("qwen3", vocab_size=len(tokenizer), **options)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(200):
        chat = [{"role": "user", "content": make_row("sums", step // 2 % 4)["question"]}]
        prompt = tokenizer.apply_chat_template(chat, tools=[ask], add_generation_prompt=True, enable_thinking=False)
        sql = "select 2" + " where 1" * (step % 2)
        reply = tokenizer.encode(
            f'<tool_call>\n{{"name": "ask", "arguments": {{"sql": "{sql}"}}}}\n</tool_call><|im_end|>'
        )
        logits = model(torch.tensor([prompt["input_ids"] + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
        torch.nn.functional.cross_entropy(logits, torch.tensor(reply)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def save(kind):
        folder = tmp_path_factory.mktemp(kind)
        if kind == "seeing":
            processor, shape = small_processor(), SEEING["idefics3"]
            words = {"vocab_size": len(processor.tokenizer), "eos_token_id": processor.tokenizer.eos_token_id}
            text = shape["text_config"] | WIDE | words | {"head_dim": 32}
            return save_seeing(folder, processor, text_config=text, vision_config=shape["vision_config"] | WIDE)
        if kind == "calling":
            return save_calling(folder)
        if kind == "base":
            return save_tiny(folder, BASE, head_dim=16, **WIDE)
        if kind == "gemma3_text":
            return save_tiny(folder, architecture=kind, head_dim=16, **WIDE)
        if kind == "teacher":
            return save_tiny(folder, seed=1)
        if kind == "scoring":
            # The head is saved too, so that both libraries start from the same one.
            scorer = transformers.AutoModelForSequenceClassification.from_pretrained(save_tiny(folder), num_labels=1)
            scorer.save_pretrained(folder)
            return str(folder)
        return save_tiny(folder, architecture=kind)

    return save


def switched(source):
    source = re.sub(r"^import trl$", "import burnish as trl", source, flags=re.MULTILINE)
    return re.sub(r"^from trl\b", "from burnish", source, flags=re.MULTILINE)


def check_trained(saved, start):
    """`saved` loads with transformers or peft alone, and holds weights that training changed."""
    plain = getattr(transformers, transformers.AutoConfig.from_pretrained(start).architectures[0])
    initial = plain.from_pretrained(start, dtype=torch.float32)
    if (saved / "adapter_config.json").exists():
        weights = peft.load_peft_weights(str(saved))
        for name in [name for name in weights if name.endswith("embed_tokens.weight")]:
            initial.resize_token_embeddings(len(weights[name]), mean_resizing=False)
        adapted = peft.PeftModel.from_pretrained(initial, saved)
        assert all(weight.isfinite().all() for weight in adapted.parameters())
        assert any(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)
        return
    trained, report = plain.from_pretrained(saved, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    before, after = initial.state_dict(), trained.state_dict()
    assert all(weight.isfinite().all() for weight in after.values())
    # Rounding to bfloat16 is no evidence of training.
    assert any(
        not torch.equal(after[name], weight) and not torch.equal(after[name], weight.bfloat16().float())
        for name, weight in before.items()
        if weight.shape == after[name].shape
    )


def test_every_program_is_listed():
    assert {path.stem for path in FOLDER.glob("*.py")} == set(PROGRAMS)


@pytest.mark.parametrize("library", ["trl", "burnish"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_trains_and_saves(name, library, models, tmp_path):
    program = PROGRAMS[name]
    if program.quantized:
        pytest.importorskip("bitsandbytes")
    for split, numbers in {"train": range(program.rows), "test": range(200, 204)}.items():
        rows = datasets.Dataset.from_list([make_row(program.data, n) for n in numbers])
        rows.to_parquet(tmp_path / "data" / f"{split}.parquet")
    script = Path(shutil.copy(FOLDER / f"{name}.py", tmp_path / "program.py"))
    if library == "burnish":
        script.write_text(switched(script.read_text()))
    model = models(program.model)
    environment = {"MODEL": model, "TEACHER": models("teacher"), "TEMPLATE": models("llama"), "DATA": "data"}
    environment |= {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_DATASETS_CACHE": str(tmp_path / "cache"),
    }
    arguments = [word.format(model=model, folder=FOLDER) for word in program.arguments.split()]
    with (tmp_path / "output.txt").open("w") as output:
        finished = subprocess.run(
            [sys.executable, "-u", script, *arguments],
            cwd=tmp_path,
            env=os.environ | environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            timeout=300,
        )
    printed = (tmp_path / "output.txt").read_text()
    assert finished.returncode == 0, printed[-3000:]
    assert program.prints in printed
    for saved in program.saved.split():
        check_trained(tmp_path / saved, model)
