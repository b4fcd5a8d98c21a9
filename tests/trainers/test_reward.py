"""Training a reward model, and what the saved one scores."""

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from plain import algorithm_of
from tiny import GPT2, INST, save_tiny

import burnish
from burnish.errors import InputError
from burnish.rollouts.reward_models import RewardModel

Classifier = transformers.AutoModelForSequenceClassification
TEXTS = [
    {"prompt": "Is it" + " so" * n + "?", "chosen": f" yes {n}", "rejected": " no" * (n + 1), "margin": n / 2}
    for n in range(4)
]
CHATS = [
    {"prompt": [{"role": "user", "content": row["prompt"]}]}
    | {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
    for row in TEXTS
]


@pytest.fixture(scope="module")
def models(tmp_path_factory, folder):
    return {INST: folder, GPT2: save_tiny(tmp_path_factory.mktemp("reward"), GPT2, "gpt2")}


@pytest.fixture
def reward(quiet):
    def build(model, rows, library=burnish, given=None, **options):
        args = library.RewardConfig(**quiet | {"num_train_epochs": 1} | options)
        return library.RewardTrainer(model, args=args, train_dataset=Dataset.from_list(rows), **given or {})

    return build


@pytest.mark.parametrize(
    ("name", "rows", "options"),
    [(GPT2, TEXTS, {"center_rewards_coefficient": 0.3}), (INST, CHATS, {"max_length": 44})],
)
def test_updates_and_logs_are_trls(reward, models, name, rows, options):
    runs = []
    for library in (burnish, trl):
        torch.manual_seed(0)
        model = Classifier.from_pretrained(models[name], num_labels=1)
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()
        trainer = reward(model, rows, library, optim="sgd", learning_rate=0.01, **options)
        trainer.train()
        runs.append((torch.nn.utils.parameters_to_vector(model.parameters()) - before, trainer.state.log_history[:-1]))
    (ours, logs), (theirs, trl_logs) = runs
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()
    for entry, trl_entry in zip(logs, trl_logs, strict=True):
        assert {name: entry[name] for name in trl_entry} == pytest.approx(trl_entry, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "rows", "options", "lora"),
    [
        (GPT2, TEXTS, {}, False),  # no pad token
        (INST, CHATS, {}, False),  # the pad is the stop, and a newline follows it
        (INST, TEXTS, {"pad_token": "<|endoftext|>"}, False),  # scored at the eos
        (INST, TEXTS, {"pad_token": "<|endoftext|>"}, True),
        (GPT2, TEXTS, {}, True),
    ],
)
def test_it_learns_and_the_saved_model_scores_as_trained(reward, models, tmp_path, name, rows, options, lora):
    given = {"peft_config": peft.LoraConfig(r=2, target_modules="all-linear")} if lora else {}
    trainer = reward(models[name], rows, given=given, learning_rate=1e-2, num_train_epochs=6, **options)
    trainer.train()
    assert trainer.state.log_history[-2]["accuracy"] == 1
    trainer.save_model(tmp_path / "saved")
    trainer.args.train_sampling_strategy, trainer.args.per_device_train_batch_size = "sequential", 4
    sides = [side for pair in algorithm_of(trainer).step(0).units for side in pair]
    trained = pytest.approx([float(scores.values) for scores in trainer.learner.forward(sides)], abs=1e-4)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    needed = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id} if lora else {}
    model = Classifier.from_pretrained(tmp_path / "saved", **needed)
    prompts = [row["prompt"] for row in rows for _ in range(2)]
    answers = [row[side] for row in rows for side in ("chosen", "rejected")]
    texts = [
        prompt + answer + tokenizer.eos_token
        if rows is TEXTS
        else tokenizer.apply_chat_template(prompt + answer, tokenize=False)
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    assert [model(**tokenizer(text, return_tensors="pt")).logits.item() for text in texts] == trained
    assert model(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0].tolist() == trained
    for source in (tmp_path / "saved", trainer.model):
        assert RewardModel(source, device=torch.device("cpu"))(prompts, answers) == trained


def test_long_pairs_are_dropped_and_counted_and_a_prompt_is_optional(reward, models, caplog):
    rows = [{"chosen": "good", "rejected": "bad"}, {"chosen": "fine", "rejected": " no" * 9}]
    assert reward(models[GPT2], rows, max_length=9).train().global_step == 1
    assert "1 dropped for having a side of more than 9 tokens: row 1" in caplog.text


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (TEXTS, {"max_length": 3}, "No row is left"),
        (TEXTS, {"pad_token": "the"}, "special tokens"),
        (TEXTS, {"center_rewards_coefficient": -1}, "0 or more"),
        ([{"prompt": "a", "completion": "b", "label": True}], {}, "burnish kto"),
        (CHATS, {}, "chat_template_path"),
    ],
)
def test_refusals(reward, models, rows, options, message):
    with pytest.raises(InputError, match=message):
        reward(models[GPT2], rows, **options)
