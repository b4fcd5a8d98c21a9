"""Asynchronous GRPO on stand-in vLLM servers.

TRL's trainer needs a GPU's attention kernel, so its loss and its advantages are called here on burnish's samples.
"""

import copy
from collections import defaultdict
from types import SimpleNamespace

import agents
import numpy as np
import pytest
import torch
import transformers
from algorithms.test_every_method import ASKED
from options.setups import flat_in_odd_rows, token_sum
from peft import LoraConfig
from plain import distance, flat_weights
from tiny import save_lettered
from training.test_staleness import at_step_end, logged, watched
from trl.trainer import async_grpo_trainer as theirs
from vllm_stand_in import StandIn

import burnish
from burnish import AsyncGRPOConfig, AsyncGRPOTrainer, InputError
from burnish.errors import SamplerLostError

RATE = 0.05
OPTIONS = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "optim": "sgd"}
OPTIONS |= {"learning_rate": RATE, "max_grad_norm": 0.0, "num_generations": 4, "per_device_train_batch_size": 16}
OPTIONS |= {"max_completion_length": 5, "max_steps": 2, "shuffle_dataset": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_lettered(tmp_path_factory.mktemp("model"), num_hidden_layers=1, initializer_range=0.4)


@pytest.fixture
def build(model, tmp_path):
    def make(server, given=None, **options):
        args = AsyncGRPOConfig(str(tmp_path), vllm_server_base_url=server.url, **OPTIONS | options)
        return watched(AsyncGRPOTrainer(model, flat_in_odd_rows, args, ASKED, **given or {}))

    return make


def trls_update(model, args, sequences, monkeypatch):
    """The SGD update that TRL's loss gives `model`, from a step's samples and the logprobs that the server gave."""
    rewards = np.reshape(token_sum([sequence.targets for sequence in sequences]), (-1, args.num_generations))
    advantages = [theirs.AsyncRolloutLoop.compute_advantages(None, SimpleNamespace(rewards=each)) for each in rewards]
    kept = list(zip(sequences, np.ravel(advantages), strict=True))

    def joined(read):
        return torch.cat([torch.tensor(read(*each)) for each in kept])[None]

    logits = torch.cat([model(torch.tensor(s.tokens)[None]).logits[0, s.at] for s, _ in kept])[None] / args.temperature
    logprobs, targets = logits.log_softmax(-1), joined(lambda s, _: s.targets)
    if args.top_k:
        drawn_from = torch.cat(
            [torch.zeros(len(s.at), logits.shape[-1]).scatter(1, torch.tensor(s.candidates), 1) for s, _ in kept]
        )
        logprobs = logits.masked_fill(drawn_from == 0, -torch.inf).log_softmax(-1)
    ones, size = torch.ones_like(targets), torch.tensor([float(targets.numel())])
    inputs = dict.fromkeys(["attention_mask", "position_ids", "input_ids", "shift_labels"], ones)
    inputs |= dict.fromkeys(["sampling_mask_counts", "segment_id"], 0 * ones)
    inputs |= dict.fromkeys(["global_n_tokens", "global_n_forward_tokens", "mean_seq_len"], size)
    inputs["token_index"] = ones.cumsum(1) - 1
    inputs["old_log_probs"] = joined(lambda s, _: s.columns["sampler_logprobs"])
    inputs["advantages"] = joined(lambda s, advantage: np.full(len(s.at), advantage, np.float32))
    if args.score_centering:
        inputs["sampler_ids"] = joined(lambda s, _: s.candidates)
        inputs["sampler_log_probs"] = joined(lambda s, _: s.columns["sampler_candidate_logprobs"])

    def forward(score_ids, **_):
        listed = None if score_ids is None else logprobs.gather(-1, score_ids)
        return SimpleNamespace(log_probs=logprobs.gather(-1, targets[..., None]), entropy=ones, score_log_probs=listed)

    steps = ("forward_tokens", "trained_tokens", "seq_len_weighted", "samples", "forward_s")
    trainer = SimpleNamespace(
        args=args,
        epsilon_low=args.epsilon,
        epsilon_high=args.epsilon_high or args.epsilon,
        aux_loss_enabled=False,
        accelerator=SimpleNamespace(num_processes=1, reduce=lambda value, **_: value, gather=lambda value: value),
        _metrics={"train": defaultdict(list)},
        **{f"_step_{name}": 0.0 for name in steps},
    )
    monkeypatch.setattr(theirs, "unpad_tree", lambda _: {})
    loss = theirs.AsyncGRPOTrainer.compute_loss(trainer, forward, inputs)
    before = flat_weights(model)
    loss.backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    return flat_weights(model) - before, {name: value for name, [value] in trainer._metrics["train"].items()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_sampler_logprobs": 3, "vllm_importance_sampling_clip_max": 1.05},
        {"score_centering": False, "epsilon": 0.1, "epsilon_high": 0.3, "temperature": 0.8},
        {"score_centering": False, "epsilon_high": 0.2, "top_k": 10},
    ],
    ids=str,
)
def test_a_step_on_samples_from_other_weights_is_trls(model, build, options, monkeypatch):
    with StandIn(model, noise=0.3, sampling_mask="top_k" in options) as server:
        trainer, copies = build(server, vllm_importance_sampling_clip_min=0.75, **options), []
        trainer.add_callback(at_step_end(lambda *_: copies.append(copy.deepcopy(trainer.model.state_dict()))))
        trainer.train()
    assert logged(trainer, "staleness/max") and len(trainer.steps[1]) == 8, "the two flat groups are left out"
    start = transformers.AutoModelForCausalLM.from_pretrained(model)
    start.load_state_dict(copies[0])
    found = flat_weights(trainer.model) - flat_weights(start)
    expected, metrics = trls_update(start, trainer.args, trainer.steps[1], monkeypatch)
    assert distance(found, expected) < 1e-4
    assert 0 < metrics["sampling/masked_mean"] < 1
    logs = trainer.state.log_history[1]
    assert logs["sampling/frac_modified_importance_sampling_ratio"] == pytest.approx(metrics["sampling/masked_mean"])


def test_the_likeliest_tokens_of_every_turn_are_the_servers(tmp_path):
    class Nagging:
        def reset(self):
            pass

        @burnish.responder
        def respond(self, messages):
            return "Again."

    tokenizer = agents.agent_tokenizer()
    model = agents.model_for(tokenizer, num_hidden_layers=1)
    model.lm_head.register_forward_hook(lambda *call: call[-1].index_fill(-1, torch.tensor(tokenizer.eos_token_id), 5))
    with StandIn(model) as server:
        options = OPTIONS | {"per_device_train_batch_size": 4, "max_completion_length": 300, "max_steps": 1}
        args = AsyncGRPOConfig(str(tmp_path), vllm_server_base_url=server.url, max_turns=2, **options)
        given = {"peft_config": LoraConfig(r=2), "environment_factory": Nagging}
        trainer = watched(AsyncGRPOTrainer(model, token_sum, args, ASKED, tokenizer, **given))
        trainer.train()
    assert logged(trainer, "episodes/mean_turns")[0] == 2
    for sequence in trainer.steps[0]:
        logprobs = server.base(torch.tensor(sequence.tokens)[None]).logits[0, sequence.at].log_softmax(-1)
        expected = logprobs.gather(-1, torch.tensor(sequence.candidates)).detach().numpy()
        assert expected.shape[1] == 8
        assert sequence.columns["sampler_candidate_logprobs"] == pytest.approx(expected, abs=1e-4)


def test_what_cannot_give_the_likeliest_tokens_is_refused(model, build):
    def rollouts(prompts, trainer):
        return {name: [[3]] * len(prompts) for name in ("prompt_ids", "completion_ids")} | {
            "logprobs": [[-1.0]] * len(prompts)
        }

    with StandIn(model) as server:
        with pytest.raises(InputError, match=r"rollout_func cannot return. Set score_centering=False"):
            build(server, {"rollout_func": rollouts}).train()
        with pytest.raises(SamplerLostError, match="logprobs of 21"):
            build(server, num_sampler_logprobs=21).train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_vllm": False}, "score_centering=False or max_staleness=0"),
        ({"top_k": 20}, "top_k is not supported with score_centering"),
        ({"top_p": 0.9, "score_centering": False}, "Set top_k as well"),
        ({"repetition_penalty": 1.1}, "repetition_penalty"),
        ({"vllm_importance_sampling_clip_min": 5.0}, "no room"),
        ({"vllm_server_port": 8001}, "vllm_server_base_url"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        AsyncGRPOConfig(**options)


@pytest.mark.parametrize(
    "name", ["token_budget", "max_concurrent_rollouts", "weight_sync_steps", "rollout_worker_timeout", "epsilon"]
)
def test_an_idle_option_says_so(name, caplog):
    AsyncGRPOConfig(**{name: 2})
    assert name in caplog.text and "has no effect" in caplog.text


@pytest.mark.parametrize(("given", "steps", "size"), [(1, 1, 8), (1, 4, 2), (3, 2, 4), (2, 8, 2), (9, 3, 16)])
def test_a_step_is_rounded_up_to_whole_groups(given, steps, size, caplog):
    args = AsyncGRPOConfig(per_device_train_batch_size=given, gradient_accumulation_steps=steps)
    assert (args.per_device_train_batch_size, args.generation_batch_size) == (size, size * steps)
    assert (f"raised from {given} to {size}" in caplog.text) == (given != size)
