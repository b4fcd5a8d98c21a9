"""Off-policy samples whose model is a table of logits, for comparing policy losses with TRL's at little cost."""

from dataclasses import dataclass

import torch
import transformers
from datasets import Dataset
from tiny import tiny_model
from tokenizers import Tokenizer, models

from burnish import Batch, Scores, Sequence
from burnish.algorithms.weighting import BatchPart, weigh
from burnish.objectives.metrics import combine, detach
from burnish.objectives.surrogates import with_candidates

LENGTHS, VOCABULARY = [7, 3, 5, 1, 7, 4, 6, 2], 12
ROWS, WIDTH = len(LENGTHS), max(LENGTHS)


@dataclass
class Table:
    logits: torch.Tensor  # [ROWS, WIDTH, VOCABULARY]
    old: torch.Tensor  # logprobs of the same shape
    reference: torch.Tensor
    tokens: torch.Tensor  # [ROWS, WIDTH]
    mask: torch.Tensor
    advantages: torch.Tensor  # [ROWS]

    def sampled(self, logprobs):
        return logprobs.gather(-1, self.tokens[..., None])[..., 0]

    def logprobs_and_entropy(self):
        every = self.logits.log_softmax(-1)
        return self.sampled(every), -(every.exp() * every).sum(-1)

    def trl_inputs(self):
        ones = torch.ones(ROWS, 1, dtype=torch.long)
        return {
            "prompt_ids": ones,
            "prompt_mask": ones,
            "completion_ids": self.tokens,
            "completion_mask": self.mask.long(),
            "advantages": self.advantages,
            "num_items_in_batch": self.mask.sum(),
            "old_per_token_logps": self.sampled(self.old),
            "ref_per_token_logps": self.sampled(self.reference),
        }


def table():
    torch.manual_seed(3)
    logits = 1.5 * torch.randn(ROWS, WIDTH, VOCABULARY)
    old, reference = ((logits + 0.6 * torch.randn_like(logits)).log_softmax(-1) for _ in range(2))
    tokens = torch.distributions.Categorical(logits=old).sample()
    mask = torch.arange(WIDTH) < torch.tensor(LENGTHS)[:, None]
    mask[0, 2:4] = False  # as a tool's output is
    advantages = torch.tensor([1.2, -0.7, -1.5, 0.4, -0.3, 0.9, 0.0, -1.1])
    return Table(logits.requires_grad_(), old, reference, tokens, mask, advantages)


def ours(loss, reduction):
    """The loss, its gradient for the logits, and its metrics. Masked tokens are targets without weight."""
    data, sequences = table(), []
    for row, old in enumerate(data.sampled(data.old)):
        sequence = Sequence.from_completion([1], data.tokens[row]).with_columns(
            mask=data.mask[row], advantages=data.advantages[row], old_logprobs=old, sampler_logprobs=old
        )
        if count := loss.surrogate.num_candidates:
            logprobs, tokens = data.old[row].topk(count)
            sequence = with_candidates(sequence, Scores(old, top_tokens=tokens, top_logprobs=logprobs))
        sequences.append(sequence)
    [part] = weigh(
        weigh([BatchPart(sequences, sequences)], reduction, max_length=WIDTH), "token", into="entropy_weights"
    )
    logprobs, entropy = data.logprobs_and_entropy()
    fields = {"entropy": entropy if loss.head.entropy_gradient else entropy.detach()}
    if loss.head.reference:
        fields["reference"] = data.sampled(data.reference)
    if loss.head.candidates:
        candidates = torch.stack([torch.from_numpy(sequence.candidates) for sequence in sequences])
        fields["candidate_logprobs"] = data.logits.log_softmax(-1).gather(-1, candidates)
    scores = Scores(logprobs, **fields).map(lambda values: values.flatten(0, 1))
    value, metrics = loss(scores, Batch(part.sequences, torch.device("cpu"), [ROWS]))
    return value.item(), torch.autograd.grad(value, data.logits)[0], combine([detach(metrics)])


def trl_trainer(trainer_class, config_class, folder, options):
    """A trainer that only lends its loss, around the smallest model and tokenizer."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0")), eos_token="0"
    )
    tiny_model(vocab_size=VOCABULARY, num_hidden_layers=1).save_pretrained(f"{folder}/model")
    common = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    args = config_class(
        f"{folder}/out", per_device_train_batch_size=ROWS, max_completion_length=WIDTH, **common | options
    )
    rows = Dataset.from_list([{"prompt": "1"}] * ROWS)
    trainer = trainer_class(f"{folder}/model", lambda **_: None, args, rows, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    return trainer


def trl_outcome(trainer, inputs, logits):
    value = trainer.compute_loss(trainer.model, inputs)
    metrics = {name: float(values[-1]) for name, values in trainer._metrics["train"].items()}
    return value.item(), torch.autograd.grad(value, logits)[0], metrics
