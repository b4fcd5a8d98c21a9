"""Every way of writing and scoring episodes gives one process's run, in every layout."""

from functools import partial

import pictured
import pytest
import transformers
from agents import agent_tokenizer, model_for
from parallel.sampled import CASES, LAYOUTS, ROWS, check_on_two_ranks, outcome, run
from pictured import noise, save_seeing, says, small_processor


@pytest.mark.parametrize("layout", LAYOUTS)
def test_episodes_of_every_kind(tmp_path, layout):
    alone = check_on_two_ranks(tmp_path, LAYOUTS[layout], CASES)
    assert alone["tools"].logs[0]["tools/call_frequency"] == 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_reward_model_and_sampling_from_other_weights(tmp_path, layout):
    tokenizer, judge, teacher = agent_tokenizer(), str(tmp_path / "judge"), str(tmp_path / "teacher")
    model_for(tokenizer, seed=1).save_pretrained(teacher)
    tokenizer.save_pretrained(teacher)
    transformers.AutoModelForSequenceClassification.from_pretrained(teacher, num_labels=1).save_pretrained(judge)
    tokenizer.save_pretrained(judge)
    answered = [{"messages": [*row["prompt"], {"role": "assistant", "content": "So"}]} for row in ROWS]
    taught = {"options": {"lmbda": 0.0, "seq_kd": True}, "teacher_model": teacher, "train_dataset": answered}
    cases = {
        "reward model": partial(run, reward_funcs=judge),
        "teacher": partial(run, method="GKD", **taught),
        "snapshot": partial(run, method="SSD", options={"filter_empty": False, "temperature": 0.7}),
        "teacher's prompt": partial(run, method="SDFT", options={"generate_from_teacher": True}),
    }
    check_on_two_ranks(tmp_path, LAYOUTS[layout], cases)


@pytest.mark.parametrize("layout", ["replicated", "fsdp"])
def test_an_image_or_all_targets_on_one_rank_only(tmp_path, layout):
    processor = small_processor()
    model, seen, unseen = save_seeing(tmp_path / "model", processor), says(noise(0), "What is it?"), says("No image.")

    def look(method, prompts, folder, layout):
        size = len(prompts) * (2 if method == "GRPO" else 1)
        options = {"optim": "sgd", "learning_rate": 0.05, "report_to": "none", "logging_steps": 1}
        options |= {"per_device_train_batch_size": size if layout is None else -(-size // 2)} | (layout or {})
        return outcome(pictured.build(method, model, prompts, folder, options=options, processing_class=processor))

    cases = {
        f"{method} on {len(prompts)}": partial(look, method, prompts)
        for method in ("SFT", "GRPO")
        for prompts in ([seen, unseen], [seen])
    }
    check_on_two_ranks(tmp_path, LAYOUTS[layout], cases)
