"""Statistics beyond the target's logprob, against full logits of one sequence at a time."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig
from plain import distance, flat_weights, forest, take_gradient
from tiny import tiny_model

from burnish import Head, InputError, Learner, Sampler, SamplingParams, Sequence
from burnish.objectives import CrossEntropy
from burnish.sequence import Teacher

pytestmark = pytest.mark.device


@dataclass
class Weighted:
    """sum(weights * one field of the scores)."""

    head: Head
    field: str

    def __call__(self, scores, batch):
        values = getattr(scores, self.field)
        return (batch["weights"] * values.view(len(values), -1).sum(-1)).sum(), {}


def distributions(model, sequence, temperature=1.0):
    logits = model(torch.tensor(sequence.tokens, device=model.device)[None]).logits[0, sequence.at]
    return (logits / temperature).log_softmax(-1)


def assert_same_gradient(learner, sequences, loss, plain):
    learner.policy.chunk_rows = 5
    found = learner.forward_backward(sequences, loss).metrics["loss"]
    gradient = take_gradient(learner.model)
    expected = sum((torch.tensor(s.columns["weights"]) * plain(s).cpu()).sum() for s in sequences)
    expected.backward()
    assert found == pytest.approx(expected.item(), rel=1e-3)
    assert distance(gradient, take_gradient(learner.model)) < 1e-4


def reverse_kl(student, teacher):
    return (student.exp() * (student - teacher)).sum(-1)


def move(learner):
    learner.forward_backward(forest(5), CrossEntropy())
    learner.optim_step(learning_rate=0.02)


def test_entropy_has_a_gradient_when_asked(device):
    learner = Learner(tiny_model(), device=device, bf16=False)

    def plain(sequence):
        return torch.distributions.Categorical(logits=distributions(learner.model, sequence, 0.7)).entropy()

    assert_same_gradient(learner, forest(0), Weighted(Head(0.7, entropy_gradient=True), "entropy"), plain)


def test_candidates_top_tokens_and_collision(device):
    learner, rng = Learner(tiny_model(), device=device, bf16=False), np.random.default_rng(0)
    sequences = [replace(s, candidates=rng.integers(64, size=(len(s.at), 3))) for s in forest(0)]

    def plain(sequence):
        return distributions(learner.model, sequence).cpu().gather(-1, torch.tensor(sequence.candidates)).sum(-1)

    assert_same_gradient(learner, sequences, Weighted(Head(candidates=True), "candidate_logprobs"), plain)
    for sequence, scores in zip(sequences, learner.forward(sequences, Head(top_k=2, collision=True)), strict=True):
        logprobs = distributions(learner.model, sequence).detach().cpu()
        assert torch.equal(scores.top_tokens, logprobs.topk(2).indices)
        torch.testing.assert_close(scores.top_logprobs, logprobs.topk(2).values)
        torch.testing.assert_close(scores.collision, logprobs.exp().square().sum(-1).log())


def test_logprobs_within_candidates_count_each_once_for_the_policy_and_the_reference(device):
    learner, rng = Learner(tiny_model(), device=device, bf16=False), np.random.default_rng(0)
    learner.snapshot("reference")
    move(learner)

    def with_sets(sequence):
        others = (sequence.targets[:, None] + 1 + rng.permutation(63)[: rng.integers(1, 6)]) % 64
        return replace(sequence, candidates=np.where(rng.random(others.shape) < 0.3, sequence.targets[:, None], others))

    def plain(sequence, model=learner.model):
        rows = zip(distributions(model, sequence, 0.7), sequence.targets, sequence.candidates, strict=True)
        return torch.stack([row[own] - row[list({own, *others})].logsumexp(0) for row, own, others in rows])

    sequences, head = list(map(with_sets, forest(0))), Head(0.7, reference=True, within_candidates=True)
    assert_same_gradient(learner, sequences, Weighted(head, "logprobs"), plain)
    for sequence, scores in zip(sequences, learner.forward(sequences, head), strict=True):
        torch.testing.assert_close(scores.reference, plain(sequence, tiny_model().to(device)).cpu())


@pytest.mark.parametrize("layout", ["tree", "rows"])
def test_each_sequence_is_compared_with_its_own_teacher_and_view(layout, device):
    learner = Learner(tiny_model(), device=device, bf16=False, layout=layout, micro_batch_tokens=60)
    models = {"earlier": tiny_model().to(device), "other": tiny_model("gemma2", hidden_size=16, seed=1)}
    learner.snapshot("earlier")
    learner.attach("other", models["other"])
    models["other"].set_attn_implementation("eager")  # SDPA would ignore its soft cap
    models["policy"] = learner.model
    move(learner)
    sequences = [
        replace(s, teacher=Teacher(name, Sequence(np.r_[[9] * index, s.tokens], s.at + index, s.targets)))
        for index, (s, name) in enumerate(zip(forest(0), [*models] * 3, strict=False))
    ]

    def plain(sequence):
        taught = distributions(models[sequence.teacher.weights], sequence.teacher.view, 0.7).detach()
        return reverse_kl(distributions(learner.model, sequence, 0.7), taught)

    assert_same_gradient(learner, sequences, Weighted(Head(0.7, divergence=reverse_kl), "divergence"), plain)


@pytest.mark.parametrize("attached", [False, True])
def test_a_mixed_snapshot_is_a_moving_average(attached, device):
    learner, expected = Learner(tiny_model(), device=device, bf16=False), tiny_model()
    learner.attach("average", tiny_model()) if attached else learner.snapshot("average")
    for _ in range(2):
        move(learner)
        learner.snapshot("average", mix=0.3)
        average = flat_weights(expected).lerp(flat_weights(learner.model), 0.3)
        torch.nn.utils.vector_to_parameters(average, expected.parameters())
    [completion] = Sampler(learner.policy_of("average")).generate([[1, 2]], SamplingParams(5))[0]
    sequence = Sequence.from_completion([1, 2], completion.tokens)
    logprobs = distributions(expected, sequence)[range(5), sequence.targets].detach()
    np.testing.assert_allclose(completion.logprobs, logprobs, atol=1e-4)
    np.testing.assert_allclose(learner.forward([sequence], weights="average")[0].logprobs, logprobs, atol=1e-4)
    learner.forget("average")
    with pytest.raises(InputError, match="no weights called 'average'"):
        learner.forward([sequence], weights="average")


def test_small_shares_are_not_lost_in_bf16(device):
    learner = Learner(tiny_model(), device=device, bf16=True)
    learner.snapshot("average")
    move(learner)

    def gap():
        live, average = (learner.forward(forest(1), weights=name) for name in ("policy", "average"))
        return sum((a.logprobs - b.logprobs).abs().sum() for a, b in zip(live, average, strict=True))

    before = gap()
    for _ in range(300):
        learner.snapshot("average", mix=0.005)
    assert gap() < 0.4 * before  # 0.995 ** 300 is 0.22


@pytest.mark.parametrize("adapter", [None, LoraConfig(r=2, init_lora_weights=False)], ids=["full", "LoRA"])
@pytest.mark.parametrize("layout", ["tree", "rows"])
def test_a_scalar_head_gives_the_classifiers_score_of_every_prefix(layout, adapter, tmp_path, device):
    tiny_model().save_pretrained(tmp_path)
    learner = Learner(tmp_path, scalar_head=True, peft_config=adapter, layout=layout, device=device, bf16=False)
    assert any(p.requires_grad for name, p in learner.model.named_parameters() if "score" in name)

    def plain(sequence):
        tokens = torch.tensor(sequence.tokens, device=device)[None]
        return torch.cat([learner.model(tokens[:, : at + 1]).logits[0] for at in sequence.at])

    assert_same_gradient(learner, forest(0, count=4, longest=8), Weighted(Head(), "values"), plain)


def test_a_model_with_the_wrong_head_is_refused():
    with pytest.raises(InputError, match="AutoModelForSequenceClassification"):
        Learner(tiny_model(), scalar_head=True)
    config = tiny_model(num_labels=1).config
    with pytest.raises(InputError, match="AutoModelForCausalLM"):
        Learner(transformers.AutoModelForSequenceClassification.from_config(config))
