"""A tiny run of each method, and the models that such runs load from the present folder."""

import dataclasses
import shutil
from pathlib import Path

import agents
import pictured
import torch
import transformers
from algorithms.test_every_method import ANSWERED, ASKED, HINTED, LABELLED, PAIRED
from plain import plain_logprobs
from tiny import save_lettered

import burnish

OUTPUT = Path("out")  # emptied before every run
# SGD without clipping, since Adam and clipping would both hide a change in the size of the gradient.
_DEFAULTS = {
    "model": "model",
    "output_dir": str(OUTPUT / "run"),
    "use_cpu": True,
    "bf16": False,
    "optim": "sgd",
    "learning_rate": 0.05,
    "max_grad_norm": 0.0,
    "lr_scheduler_type": "constant",
    "per_device_train_batch_size": 4,
    "max_steps": 1,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}


class Setup:
    """A method, with options for its config and arguments for its trainer. Calling it gives a copy with more."""

    def __init__(self, method, **settings):
        self.method, self.settings = method, settings

    def __call__(self, **settings):
        return Setup(self.method, **self.settings | settings)

    def build(self, **settings):
        config_class, trainer_class = (getattr(burnish, self.method + kind) for kind in ("Config", "Trainer"))
        arguments = _DEFAULTS | self.settings | settings
        names = arguments.keys() & {field.name for field in dataclasses.fields(config_class)}
        options = {name: arguments.pop(name) for name in names}
        return trainer_class(args=config_class(**options), **arguments)


def token_sum(completion_ids, **_):
    return [sum(ids) % 11 / 5 for ids in completion_ids]


def first_token(completion_ids, **_):
    return [float(ids[0] % 4) for ids in completion_ids]


def flat_in_odd_rows(prompts, completion_ids, **_):
    """Every completion of every second prompt gets the same reward."""
    is_even = [int(prompt[-1]["content"][-1]) % 2 == 0 for prompt in prompts]
    return [reward * even for reward, even in zip(token_sum(completion_ids), is_even, strict=True)]


_COMPLETIONS = ("<think>m</think>no<|im_end|>", "yes", "maybe so", "k<|im_end|>", "sure<|im_end|>", "not yet<|im_end|>")


@torch.no_grad()
def written(prompts, trainer):
    """A rollout_func whose completions differ in length, and are not all finished, as a random model's seldom do.

    Its logprobs are a little off the model's, in both directions, as those of another sampler would be.
    """
    rollouts = {"prompt_ids": [], "completion_ids": [], "logprobs": []}
    for index, prompt in enumerate(prompts):
        prompt_ids = trainer.chat.prompt(prompt).tokens.tolist()
        ids = trainer.processing_class.encode(_COMPLETIONS[index % len(_COMPLETIONS)])
        logprobs = plain_logprobs(trainer.model, burnish.Sequence.from_completion(prompt_ids, ids))
        error = 0.3 * torch.tensor(ids).sin()
        for values, value in zip(rollouts.values(), (prompt_ids, ids, (logprobs + error).tolist()), strict=True):
            values.append(value)
    return rollouts


_SAMPLED = {"train_dataset": ASKED, "max_completion_length": 4}
_REWARDED = _SAMPLED | {"reward_funcs": token_sum, "num_generations": 2}

SFT = Setup("SFT", train_dataset=ANSWERED)
DPO = Setup("DPO", train_dataset=PAIRED, max_steps=2)  # in the first step, the model is still its reference
ORPO = Setup("ORPO", train_dataset=PAIRED)
CPO = Setup("CPO", train_dataset=PAIRED)
KTO = Setup("KTO", train_dataset=LABELLED, max_steps=2)
REWARD = Setup("Reward", train_dataset=PAIRED)
GRPO = Setup("GRPO", **_REWARDED)
RLOO = Setup("RLOO", **_REWARDED)
ASYNC_GRPO = Setup("AsyncGRPO", **_REWARDED, use_vllm=False, max_staleness=0)
PPO = Setup("PPO", train_dataset=ASKED, reward_funcs=token_sum, response_length=4, num_ppo_epochs=1)
ONLINE_DPO = Setup("OnlineDPO", train_dataset=ASKED, reward_funcs=token_sum, max_new_tokens=4)
DISTILLATION = Setup("Distillation", **_SAMPLED, teacher_model_name_or_path="teacher")
GKD = Setup("GKD", train_dataset=ANSWERED, max_new_tokens=4, lmbda=1.0, teacher_model_name_or_path="teacher")
SDFT = Setup("SDFT", **_SAMPLED | {"train_dataset": HINTED}, num_generations=2)
SDPO = Setup("SDPO", **_REWARDED, success_reward_threshold=0.0)
SSD = Setup("SSD", **_SAMPLED, temperature=0.7, filter_empty=False)

# A teacher with two branches, which is read from a download cache.
CACHED = {"cache_dir": "downloads", "local_files_only": True}


def save_models():
    save_lettered("model")
    save_lettered("teacher", seed=1)
    save_lettered("other", seed=2)
    save_lettered("experts", "qwen3_moe")
    for seed, name in enumerate(("scorer", "other-scorer")):
        torch.manual_seed(seed)
        scorer = transformers.AutoModelForSequenceClassification.from_pretrained("other", num_labels=1, pad_token_id=1)
        scorer.save_pretrained(name)
        transformers.AutoTokenizer.from_pretrained("other").save_pretrained(name)

    tokenizer = agents.agent_tokenizer()
    tokenizer.save_pretrained("agent")
    agents.model_for(tokenizer).save_pretrained("agent")
    pictured.save_seeing("vision", pictured.small_processor())

    repository = Path(CACHED["cache_dir"], "models--org--teacher")
    (repository / "refs").mkdir(parents=True)
    for branch, commit, source in (("main", "a" * 40, "teacher"), ("newer", "b" * 40, "other")):
        (repository / "refs" / branch).write_text(commit)
        shutil.copytree(source, repository / "snapshots" / commit)

    turns = "{% for m in messages %}{{ m.role }}{{ colon or ':' }}{{ m.content }}<|im_end|>{% endfor %}"
    Path("template.jinja").write_text(turns + "{% if add_generation_prompt %}assistant{{ colon or ':' }}{% endif %}")
