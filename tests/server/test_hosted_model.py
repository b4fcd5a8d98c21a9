import weakref
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny import tiny_model

from burnish.errors import InputError
from burnish.learner.adapters import Adam
from burnish.model.lora import Lora
from burnish.sequence import Sequence
from burnish.server.hosted_model import HostedModel

ADAM = Adam(learning_rate=0.02)


def opened(folder, architecture="llama", **options):
    tiny_model(architecture, **options).save_pretrained(folder)
    return HostedModel(str(folder), {"device": "cpu", "bf16": False, "micro_batch_tokens": 16})


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    return opened(tmp_path_factory.mktemp("base"), tie_word_embeddings=True)


def data(seed=0):
    rng = np.random.default_rng(seed)
    rows = [np.r_[1, 2, 3, rng.integers(64, size=length)] for length in (9, 2, 12, 5)]
    return [
        Sequence(row[:-1], np.arange(len(row) - 1), row[1:], {"weights": np.r_[0, rng.normal(size=len(row) - 2)]})
        for row in rows
    ]


def train(hosted, name, steps=2, adam=ADAM):
    for step in range(steps):
        hosted.run(name, data(step), "cross_entropy", {}, learn=True)
        hosted.step(name, adam)
    return hosted.adapter(name).tensors


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def plain(hosted, folder):
    base = transformers.AutoModelForCausalLM.from_pretrained(hosted.name)
    return peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval()


def logprobs_of(model, sequence):
    return model(torch.tensor(sequence.tokens)[None]).logits[0].log_softmax(-1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3_moe"])
def test_steps_equal_those_of_plain_peft_and_adamw(tmp_path, architecture):
    hosted = opened(tmp_path / "base", architecture, tie_word_embeddings=True)
    hosted.create("a", Lora(4, seed=0))
    hosted.save("a", tmp_path / "start", optimizer=False)
    model = plain(hosted, tmp_path / "start")
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.01, betas=(0.5, 0.7), eps=1e-3, weight_decay=0.3)
    for step in range(3):
        sequences = data(step)
        found, metrics = hosted.run("a", sequences, "cross_entropy", {}, learn=True)
        expected = [logprobs_of(model, s)[s.at, s.targets] for s in sequences]
        loss = -sum(each @ torch.tensor(s.columns["weights"]) for each, s in zip(expected, sequences, strict=True))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 0.5)
        optimizer.step()
        optimizer.zero_grad()
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)
        assert metrics == {"loss:sum": pytest.approx(loss.item(), abs=1e-3)}
        stepped = hosted.step("a", Adam(0.01, 0.5, 0.7, 1e-3, 0.3, 0.5))
        assert norm > 0.5 and stepped == {"grad_norm:mean": pytest.approx(float(norm), rel=1e-3)}
    tensors = hosted.adapter("a").tensors
    assert any("experts" in name for name in tensors) == (architecture == "qwen3_moe")
    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    torch.testing.assert_close(tensors, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ((True, False, False), {"q_proj", "k_proj", "v_proj", "o_proj"}),
        ((False, True, False), {"gate_proj", "up_proj", "down_proj"}),
        ((False, False, True), {"lm_head"}),
    ],
)
def test_each_kind_of_layer_can_be_trained_alone(hosted, kinds, expected):
    hosted.create("a", Lora(2, 0, *kinds))
    assert {name.split(".")[-3] for name in train(hosted, "a", 1)} == expected


def test_clients_share_the_base_and_nothing_else(hosted):
    hosted.create("alone", Lora(4, seed=1))
    alone = train(hosted, "alone")
    for name, seed in ("a", 1), ("b", 2):
        hosted.create(name, Lora(4, seed=seed))
    hosted.run("b", data(5), "cross_entropy", {}, learn=True)
    assert same(train(hosted, "a"), alone) and not same(train(hosted, "b"), alone)
    places = {p.data_ptr() for p in hosted.base().model.parameters()}
    assert {p.data_ptr() for p in hosted._learners["a"].model.parameters() if not p.requires_grad} == places


def test_a_loaded_model_continues_bit_for_bit(hosted, tmp_path):
    hosted.create("a", Lora(4, seed=1))
    saved = train(hosted, "a")
    hosted.save("a", tmp_path, optimizer=True)
    hosted.load("b", tmp_path, optimizer=True)
    hosted.load("c", tmp_path, optimizer=False)
    assert same(hosted.adapter("c").tensors, saved)
    onward = train(hosted, "a")
    assert same(train(hosted, "b"), onward) and not same(train(hosted, "c"), onward)
    assert same(load_file(tmp_path / "adapter_model.safetensors"), saved)


def test_refused_requests_leave_the_gradient_as_it_was(hosted):
    for name in "clean", "a":
        hosted.create(name, Lora(4, seed=1))
        hosted.run(name, data(7), "cross_entropy", {}, learn=True)
    good = data()[0]
    faults = {
        "its gradient is not finite": good.with_columns(weights=np.full(len(good.at), 1e38)),
        "Datum 4 has weights that are not finite": good.with_columns(weights=np.full(len(good.at), np.nan)),
        "Datum 4 has the inputs .*mask": good.with_columns(mask=good.at),
        "Datum 4 holds the token id 64": Sequence([64], [0], [1], {"weights": [1]}),
    }
    for message, sequence in faults.items():
        with pytest.raises(InputError, match=message):
            hosted.run("a", [*data(), sequence], "cross_entropy", {}, learn=True)
    hosted.run("a", data(), "cross_entropy", {}, learn=False)
    assert same(train(hosted, "a"), train(hosted, "clean"))


def test_a_failure_halfway_through_a_request_leaves_the_gradient_as_it_was(hosted):
    for name in "clean", "a":
        hosted.create(name, Lora(4, seed=1))
        hosted.run(name, data(7), "cross_entropy", {}, learn=True)
    passes = [None]  # the second micro-batch finds it empty
    layer = hosted._learners["a"].policy.layers[0]
    with layer.register_forward_hook(lambda *_: passes.pop()), pytest.raises(IndexError, match="pop"):
        hosted.run("a", data(), "cross_entropy", {}, learn=True)
    assert same(train(hosted, "a"), train(hosted, "clean"))


def test_a_step_on_a_gradient_that_is_not_finite_is_an_error(hosted):
    for name in "clean", "a":
        hosted.create(name, Lora(4, seed=1))
    hosted.run("a", data(), "cross_entropy", {}, learn=True)
    hosted._learners["a"].policy.weights.masters[0].grad.fill_(torch.inf)
    with pytest.raises(InputError, match="No step was taken"):
        hosted.step("a", ADAM)
    assert same(train(hosted, "a"), train(hosted, "clean"))


def test_stable_reinforce_weighs_each_token_by_its_ratio_up_to_two(hosted):
    for name in "a", "by hand":
        hosted.create(name, Lora(4, seed=1))
    sequence = data()[1]
    (now,), _ = hosted.run("a", [sequence], "cross_entropy", {}, learn=False)
    advantages = np.array([1, -1, 2, -3])
    inputs = {"logprobs": now - np.log([0.5, 1.5, 10, 10]), "advantages": advantages}
    hosted.run("a", [replace(sequence, columns=inputs)], "stable_reinforce", {}, learn=True)
    weighted = sequence.with_columns(weights=advantages * [0.5, 1.5, 2, 2])
    hosted.run("by hand", [weighted], "cross_entropy", {}, learn=True)
    assert hosted.step("a", ADAM) == pytest.approx(hosted.step("by hand", ADAM), rel=1e-5)


def test_a_precision_that_could_not_be_shared_is_refused(hosted):
    with pytest.raises(InputError, match="Drop dtype"):
        HostedModel(hosted.name, {"model_init_kwargs": {"dtype": "float16"}})


def test_datums_may_have_any_number_of_targets_at_a_position(hosted):
    hosted.create("a", Lora(2))
    one, two, three, _ = data()
    wide = [
        Sequence(s.tokens, s.at, s.targets, {"weights": np.ones((len(s.at), k))}, (s.targets[:, None] + range(k)) % 64)
        for s, k in ((two, 2), (three, 3))
    ]
    found, metrics = hosted.run("a", [wide[0], one, wide[1]], "cross_entropy", {}, learn=True)
    for ours, sequence in zip(found[::2], wide, strict=True):
        expected = logprobs_of(hosted.base().model, sequence).gather(1, torch.tensor(sequence.candidates))
        np.testing.assert_allclose(ours, expected, atol=1e-5)
    total = found[0].sum() + found[1] @ one.columns["weights"] + found[2].sum()
    assert metrics["loss:sum"] == pytest.approx(-total, rel=1e-5)


def test_release_frees_the_adapter(hosted):
    hosted.create("a", Lora(4))
    train(hosted, "a", 1)
    masters = [weakref.ref(master) for master in hosted._learners["a"].policy.weights.masters]
    hosted.release("a")
    assert all(master() is None for master in masters)
    with pytest.raises(InputError, match="no model 'a'"):
        hosted.step("a", ADAM)


@pytest.mark.parametrize("settings", [{"eps": 0}, {"beta2": 1}, {"learning_rate": np.nan}, {"grad_clip_norm": -1}])
def test_adam_settings_out_of_range_are_refused(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Adam(**settings)
