"""Real megatron-core, on real ranks, against the torch learner in one process."""

import runpy
from functools import cache
from pathlib import Path

import learner_steps
import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel
from ranks import on_ranks
from tiny import tiny_model
from transformers import AutoModelForCausalLM

import burnish.learner.megatron.runner  # noqa: F401  (once, before the ranks are forked)
from burnish import Learner, Parallel, Sequence
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.model.parallel.shards import whole
from burnish.objectives import ClippedPolicyLoss, CrossEntropy

CPU = torch.device("cpu")
ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
MODELS = {
    "qwen3": {"tie_word_embeddings": True, "vocab_size": 67},
    "qwen2": {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 4},
    "llama": {"rope_parameters": ROPE, "attention_bias": True, "mlp_bias": True, "vocab_size": 67},
    "mistral": {"sliding_window": None},
}
ADAPTERS = {
    "full": None,
    "lora": {"target_modules": "all-linear"},
    "sparse": {
        "target_modules": r".*(\.1\..*(v|up|o)_proj|lm_head)",
        "use_rslora": True,
        "rank_pattern": {"v_proj": 2},
    },
}
CASES = [(model, "full") for model in MODELS] + [("qwen3", "lora"), ("qwen2", "lora"), ("llama", "sparse")]
LOSSES = {"sft": CrossEntropy(), "grpo": ClippedPolicyLoss(beta=0.3, temperature=0.8)}
TENSOR, PIPELINE = Parallel(engine="megatron", tensor=2), Parallel(engine="megatron", pipeline=2)
LAYOUTS = {"tensor": TENSOR, "pipeline": PIPELINE}


def on_shimmed_ranks(size, work):
    install = runpy.run_path(str(Path(__file__).with_name("shimmed.py")))["install"]
    return on_ranks(size, lambda: install() or work(), seconds=500)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Biases and norms are drawn too: at 0 and 1, one in the wrong place would not show."""
    folder = tmp_path_factory.mktemp("models")
    for name, options in MODELS.items():
        model = tiny_model(name, **options)
        for parameter in model.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
        model.save_pretrained(folder / name)
    return folder


def build(root, model, adapter, parallel, **options):
    config = ADAPTERS[adapter] and LoraConfig(r=4, init_lora_weights=False, **ADAPTERS[adapter])
    torch.manual_seed(0)
    options = {"bf16": False, "micro_batch_tokens": 30, "peft_config": config} | options
    learner = Learner(root / model, parallel=parallel, **options)
    learner.optimizer = torch.optim.SGD(learner.policy.weights.masters, lr=0.05)
    return learner


def episodes(vocab_size=64):
    rng = np.random.default_rng(0)
    stem, lengths = [vocab_size - 1, 0, 5, vocab_size // 2], [1, 9, 30, 2, 14]
    plain = [Sequence.from_completion(stem, [*rng.integers(vocab_size, size=n), vocab_size - 1]) for n in lengths]
    return [sequence.with_columns(weights=0.1, advantages=rng.normal()) for sequence in plain]


def logprobs(learner):
    return torch.cat([scores.logprobs for scores in learner.forward(episodes(learner.policy.vocab_size))])


def measured(learner):
    """The second loss meets weights that have moved away from the reference."""
    learner.snapshot("reference")
    found = {}
    for name, loss in LOSSES.items():
        scores = logprobs(learner)
        value = learner.forward_backward(episodes(learner.policy.vocab_size), loss).metrics["loss"]
        gradients = [whole(master.grad, CPU).clone() for master in learner.policy.weights.masters]
        found[name] = scores, value, gradients
        learner.optim_step()
    return found


def assert_close(found, expected, tolerance=1e-4):
    (scores, value, gradients), (plain_scores, plain_value, plain_gradients) = found, expected
    assert (scores - plain_scores).norm() < tolerance * plain_scores.norm()
    assert value == pytest.approx(plain_value, rel=tolerance, abs=tolerance)
    floor = torch.nn.utils.get_total_norm(plain_gradients) / 100
    for gradient, plain in zip(gradients, plain_gradients, strict=True):
        assert (gradient - plain).norm() < tolerance * max(plain.norm(), floor)


def round_trip(learner):
    """From the first and the last stage, a tied tensor comes back twice."""
    policy, model = learner.policy, learner.model
    held = {parameter: parameter for parameter in policy.gpt.parameters()}
    tied = model.get_input_embeddings().weight if model.config.tie_word_embeddings else None
    return {
        name: sum(world().gather(policy.working.assemble(p, held)))
        / (2 if p is tied else world().size // learner.mesh.parallel.pipeline if "_norm" in name else 1)
        for name, p in model.named_parameters()
    }


@cache
def alone(root, case):
    return measured(build(root, *case, None))


@cache
def on_megatron(root, layout):
    def work():
        found = {}
        for case in CASES:
            learner = build(root, *case, LAYOUTS[layout], activation_checkpointing=case[0] == "qwen2")
            learner.policy.chunk_rows = 7
            found[case] = {"weights": round_trip(learner)} | measured(learner)
            if case[0] == "qwen3":
                learner.save(root / layout / case[1], optimizer=True)
                found[case]["saved"] = logprobs(learner)
        return found

    return on_shimmed_ranks(2, work)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("case", CASES, ids="-".join)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_logprobs_and_gradients_are_the_torch_learners(root, layout, case, loss):
    for found in on_megatron(root, layout):
        assert_close(found[case][loss], alone(root, case)[loss])


@pytest.mark.parametrize("case", CASES, ids="-".join)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_come_back_from_megatron_exactly(root, layout, case):
    expected = dict(build(root, *case, None).model.named_parameters())
    torch.testing.assert_close(on_megatron(root, layout)[0][case]["weights"], expected, rtol=0, atol=0)


@pytest.mark.parametrize("adapter", ["full", "lora"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_is_saved_opens_in_transformers_in_peft_and_in_the_torch_learner(root, layout, adapter):
    expected, folder = on_megatron(root, layout)[0]["qwen3", adapter]["saved"], root / layout / adapter
    model = AutoModelForCausalLM.from_pretrained(folder if adapter == "full" else root / "qwen3")
    model = model if adapter == "full" else PeftModel.from_pretrained(model, folder, is_trainable=True)
    resumed = build(root, "qwen3", adapter, None)
    resumed.load(folder)
    for learner in (Learner(model, bf16=False), resumed):
        torch.testing.assert_close(logprobs(learner), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("size", "tensor", "pipeline"), [(2, 1, 1), (4, 2, 2)])
def test_preferences_teachers_clipping_and_sampling(tmp_path, size, tensor, pipeline):
    """Under data parallelism one step leaves a rank without a share."""
    folder, parallel = learner_steps.save(tmp_path), Parallel(engine="megatron", tensor=tensor, pipeline=pipeline)
    expected = [learner_steps.train(folder, lora, None) for lora in (False, True)]
    for found in on_shimmed_ranks(
        size, lambda: [learner_steps.train(folder, lora, parallel) for lora in (False, True)]
    ):
        for ours, plain in zip(found, expected, strict=True):
            learner_steps.assert_same(ours, plain)


def test_bf16_stays_near_fp32(root):
    cases = [("qwen3", "full"), ("qwen3", "lora")]
    found = on_shimmed_ranks(2, lambda: [measured(build(root, *case, PIPELINE, bf16=True)) for case in cases])[0]
    for case, ours in zip(cases, found, strict=True):
        assert_close(ours["sft"], alone(root, case)["sft"], tolerance=0.25)
        assert not torch.equal(ours["sft"][0], alone(root, case)["sft"][0])


def test_dropout_is_drawn_in_training_only_and_alike_when_layers_are_recomputed(root):
    def work():
        config = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, "lora_dropout": 0.5}
        return [
            measured(
                build(root, "qwen3", "lora", TENSOR, peft_config=LoraConfig(**config), activation_checkpointing=on)
            )
            for on in (False, True)
        ]

    (kept, recomputed), (other_rank, _) = on_shimmed_ranks(2, work)
    plain = alone(root, ("qwen3", "lora"))["sft"]
    assert_close(recomputed["sft"], kept["sft"])
    assert_close(other_rank["sft"], kept["sft"])
    torch.testing.assert_close(kept["sft"][0], plain[0], rtol=1e-4, atol=1e-4)
    assert kept["sft"][1] != pytest.approx(plain[1], rel=1e-3)


def test_refusals_reach_every_stage_and_leave_the_learner_sound(root):
    def work():
        learner = build(root, "qwen3", "full", PIPELINE)
        with pytest.raises(InputError, match="advantages"):
            learner.forward_backward(learner_steps.sequences([3, 30]), ClippedPolicyLoss())
        with pytest.raises(InputError, match="already runs here with 1 tensor-parallel ranks and 2 pipeline stages"):
            build(root, "qwen3", "full", TENSOR)
        with pytest.raises(InputError, match="layout='rows'"):
            build(root, "qwen3", "full", PIPELINE, layout="rows")
        assert not len(learner.forward([Sequence(np.array([1, 2]), np.array([], int), np.array([], int))])[0].logprobs)
        return measured(learner)

    for found in on_shimmed_ranks(2, work):
        assert_close(found["sft"], alone(root, ("qwen3", "full"))["sft"])
