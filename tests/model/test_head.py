import weakref

import pytest
import torch

from burnish import Head
from burnish.kernels.head import Projection, TeacherStates, score_in_chunks
from burnish.objectives.distillation import Divergence


@pytest.mark.parametrize("rows", [1, 4, 100])
def test_chunks_give_the_values_and_gradients_of_the_full_logits(rows):
    torch.manual_seed(0)
    linear, hidden = torch.nn.Linear(8, 5), torch.randn(11, 8, requires_grad=True)
    targets, weights = torch.randint(5, (11,)), torch.randn(11)
    head = Head(temperature=0.5, entropy=True, correct=True, mean_logit=True)
    scores = score_in_chunks(Projection(linear, scale=2.0, softcap=3.0), hidden, targets, head, rows=rows)

    logits = 3 * torch.tanh(2 * linear(hidden) / 3) / 0.5
    plain = torch.distributions.Categorical(logits=logits)
    torch.testing.assert_close(scores.logprobs, plain.log_prob(targets))
    torch.testing.assert_close(scores.entropy, plain.entropy())
    torch.testing.assert_close(scores.mean_logit, logits.mean(-1))
    assert scores.correct.tolist() == (logits.argmax(-1) == targets).tolist()
    inputs = [hidden, *linear.parameters()]
    expected = torch.autograd.grad(plain.log_prob(targets) @ weights, inputs)
    torch.testing.assert_close(torch.autograd.grad(scores.logprobs @ weights, inputs), expected)


def test_only_the_last_chunks_logits_are_kept_for_the_backward_pass():
    kept = []
    linear, hidden = torch.nn.Linear(8, 50), torch.randn(11, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tuple(tensor.shape)), lambda _: _):
        score_in_chunks(Projection(linear), hidden, torch.zeros(11, dtype=torch.long), Head(), rows=4)
    assert {shape for shape in kept if shape[-1:] == (50,)} == {(4, 50), (8, 50)}  # the second is the weight


def test_a_loss_that_reads_no_logprobs_keeps_no_chunk_after_its_backward_pass():
    seen = []

    def divergence(student, teacher):
        seen.append(weakref.ref(student.untyped_storage()))
        return Divergence(0.5)(student, teacher)

    project, hidden = Projection(torch.nn.Linear(8, 50)), torch.randn(12, 8, requires_grad=True)
    teacher, targets = TeacherStates(torch.randn(12, 8), project), torch.zeros(12, dtype=torch.long)
    scores = score_in_chunks(project, hidden, targets, Head(divergence=divergence), rows=4, teacher=teacher)
    scores.divergence.sum().backward()
    assert [storage() for storage in seen] == [None] * 5  # two of the three chunks ran again
