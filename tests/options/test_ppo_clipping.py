"""PPO's two clip ranges give the updates of a plain implementation (arXiv:1707.06347, eq. 7, and its value clip)."""

import pytest
import torch
import transformers
from plain import distance, flat_weights, plain_logprobs
from tiny import save_lettered

from burnish import PPOConfig, PPOTrainer, Sequence

PROMPT = [10, 11]
COMPLETIONS = [[20, 21, 22], [30, 31], [40], [50, 51, 52, 53]]
REWARDS = [1.0, -0.5, 0.25, 2.0]
SEQUENCES = [Sequence.from_completion(PROMPT, completion) for completion in COMPLETIONS]
EPOCHS, LEARNING_RATE, VF_COEF = 4, 0.001, 0.5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_lettered(tmp_path_factory.mktemp("model"))


def load(folder):
    torch.manual_seed(0)
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    return {"model": transformers.AutoModelForCausalLM.from_pretrained(folder), "critic": critic}


def updates(folder, train, **ranges):
    """How `train` moves the model and the critic."""
    models = load(folder)
    before = {name: flat_weights(model) for name, model in models.items()}
    train(**models, **ranges)
    return {name: flat_weights(model) - before[name] for name, model in models.items()}


def plain_ppo(model, critic, cliprange=0.2, cliprange_value=0.2):
    def scores():
        logprobs = [plain_logprobs(model, sequence) for sequence in SEQUENCES]
        values = [
            critic.score(critic.model(torch.tensor(s.tokens)[None]).last_hidden_state)[0, s.at, 0] for s in SEQUENCES
        ]
        return torch.cat(logprobs), torch.cat(values)

    with torch.no_grad():
        old_logprobs, old_values = scores()
    # With no discount and a lambda of 1, the return of every token is its completion's reward.
    returns = torch.tensor([reward for reward, tokens in zip(REWARDS, COMPLETIONS, strict=True) for _ in tokens])
    advantages = returns - old_values
    advantages = (advantages - advantages.mean()) / advantages.std()
    optimizer = torch.optim.SGD([*model.parameters(), *critic.parameters()], LEARNING_RATE)
    for _ in range(EPOCHS):
        logprobs, values = scores()
        ratio = (logprobs - old_logprobs).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - cliprange, 1 + cliprange) * advantages)
        clipped = old_values + (values - old_values).clamp(-cliprange_value, cliprange_value)
        error = torch.maximum((values - returns).square(), (clipped - returns).square())
        (VF_COEF * error.mean() / 2 - gain.mean()).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(("option", "clipped"), [("cliprange", "model"), ("cliprange_value", "critic")])
def test_a_clip_range_gives_the_plain_update(option, clipped, folder, tmp_path):
    def train(model, critic, **ranges):
        args = PPOConfig(
            str(tmp_path),
            optim="sgd",
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            max_grad_norm=0.0,
            per_device_train_batch_size=len(COMPLETIONS),
            num_ppo_epochs=EPOCHS,
            max_steps=EPOCHS,
            temperature=1.0,
            kl_coef=0.0,
            lam=1.0,
            vf_coef=VF_COEF,
            use_cpu=True,
            bf16=False,
            save_strategy="no",
            **ranges,
        )
        rollouts = {"prompt_ids": [PROMPT] * len(COMPLETIONS), "completion_ids": COMPLETIONS, "logprobs": None}
        PPOTrainer(
            args,
            model=model,
            value_model=critic,
            train_dataset=[{"prompt": "a"}] * len(COMPLETIONS),
            rollout_func=lambda *_: rollouts,
            reward_funcs=lambda completion_ids, **_: [REWARDS[COMPLETIONS.index(ids)] for ids in completion_ids],
        ).train()

    found, expected = (updates(folder, ppo, **{option: 0.05}) for ppo in (train, plain_ppo))
    assert distance(found["model"], expected["model"]) < 1e-3
    assert distance(found["critic"], expected["critic"]) < 1e-3
    for wrong in (0.025, 0.1, 0.2, 1e6):  # so that another range, the default, or none at all would not pass
        assert distance(updates(folder, plain_ppo, **{option: wrong})[clipped], expected[clipped]) > 0.02
