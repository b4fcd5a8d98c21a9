"""The divergences against their formulas under plain autograd."""

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from burnish.objectives.distillation import Divergence


def formula(p, q, a, top_k, tail):
    if top_k:
        tokens = p.topk(top_k).indices
        p, q = p.gather(-1, tokens), q.gather(-1, tokens)
        if tail:
            p, q = (torch.cat([side, 1 - side.sum(-1, keepdim=True)], -1) for side in (p, q))
    student, teacher = Categorical(p), Categorical(q)
    if a in (0, 1):
        return kl_divergence(student, teacher) if a else kl_divergence(teacher, student)
    mixture = Categorical(a * teacher.probs + (1 - a) * student.probs)
    return a * kl_divergence(teacher, mixture) + (1 - a) * kl_divergence(student, mixture)


def value_and_gradient(divergence, student, teacher):
    student = student.clone().requires_grad_()
    value = divergence(student.log_softmax(-1), teacher.log_softmax(-1))
    return value.detach(), torch.autograd.grad(value @ torch.linspace(-1, 2, len(value)), student)[0]


@pytest.fixture
def logits():
    return 2 * torch.randn(2, 5, 11, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("top_k", "tail"), [(None, False), (4, False), (4, True)])
@pytest.mark.parametrize("a", [0, 0.3, 1])
def test_value_and_gradient(a, top_k, tail, logits):
    expected = value_and_gradient(lambda p, q: formula(p.exp(), q.exp(), a, top_k, tail), *logits)
    torch.testing.assert_close(value_and_gradient(Divergence(a, top_k, tail), *logits), expected)


@pytest.mark.parametrize("a", [0, 0.3, 1])
def test_tokens_that_both_rule_out_change_nothing(a, logits):
    value, gradient = value_and_gradient(Divergence(a), *logits)
    padded = torch.nn.functional.pad(logits, (0, 3), value=-torch.inf)
    for divergence in (Divergence(a), Divergence(a, 13), Divergence(a, 99, tail=True)):
        found = value_and_gradient(divergence, *padded)
        torch.testing.assert_close(found, (value, torch.nn.functional.pad(gradient, (0, 3))))


@pytest.mark.parametrize(("top_k", "tail"), [(None, False), (2, False), (2, True)])
@pytest.mark.parametrize("a", [0, 0.5, 1])
def test_distributions_with_nothing_in_common_stay_finite(a, top_k, tail):
    student, teacher = torch.tensor([[[0.5, 0.5, 0.0]], [[0.0, 0.0, 1.0]]]).log()
    value, gradient = value_and_gradient(Divergence(a, top_k, tail), student, teacher)
    assert value.isfinite().all() and gradient.isfinite().all()
    if a == 0.5 and top_k is None:
        assert value.item() == pytest.approx(0.693147)


@pytest.mark.parametrize("a", [0, 0.5, 1])
def test_a_broken_teacher_is_not_hidden(a, logits):
    assert value_and_gradient(Divergence(a), logits[0], logits[1] * torch.nan)[0].isnan().all()


def test_it_is_traced_as_one_graph(logits):
    divergence = Divergence(0.3)
    traced = torch.compile(divergence, backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(value_and_gradient(traced, *logits), value_and_gradient(divergence, *logits))
