"""`burnish eval` without rewards: SFT's loss on held-out rows, from a frozen model."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from burnish.cli.frozen import FrozenModel
from burnish.configs.options import check_values, option, switch
from burnish.configs.types import MaxLength, TruncationMode
from burnish.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from burnish.chat import Chat
    from burnish.data import EncodeSettings, Examples, Rows
    from burnish.model.policy import Policy

_ROWS_AT_ONCE = 256
_ROWS_WITH_MEDIA = 8


@dataclass
class LossArguments:
    """The options of SFT that choose a row's targets."""

    max_length: MaxLength = option("auto", "Cut longer rows to this many tokens.")
    assistant_only_loss: bool = option(False, "Score the assistant's turns alone.")
    completion_only_loss: bool | None = switch("Score the completion alone. Unset: if the rows have one.")
    dataset_text_field: str = "text"
    truncation_mode: TruncationMode = "keep_start"

    def __post_init__(self) -> None:
        check_values(self)


class HeldOutLoss:
    """Encodes the rows once, as `SFTTrainer` would, and measures any model on them."""

    def __init__(
        self, rows: "Rows", chat: "Chat", model: FrozenModel, own: LossArguments, encoding: "EncodeSettings"
    ) -> None:
        from burnish.configs.loading import context_length
        from burnish.configs.sft import SFTConfig
        from burnish.data import encode_rows

        config = SFTConfig("unused", use_cpu=True, model_init_kwargs=model.options(), **vars(own))
        self._format = config.make_format(context_length(model.model_name_or_path, config), held_out=True)
        self._rows, self._most = rows, encoding.stream_rows
        self._examples: Examples = encode_rows(rows, chat, self._format, encoding)
        self._examples.report.show()

    def score(self, policy: "Policy") -> tuple[dict[str, Any], "np.ndarray"]:
        """Return the summary, and a value for each row whose mean is the loss."""
        from burnish.cli.scorecard import FORMAT_VERSION, estimate

        if policy.max_positions is not None:
            row, length = self._examples.longest()
            with self._rows.blame(row):
                self._format.check_length(length, policy.max_positions)
        counts, losses, correct = self._sums(policy).T
        if not math.isfinite(losses.sum()):
            raise InputError("The model's logits are not finite, so it has no loss. Use an earlier checkpoint.")
        by_row = _linearised(losses, counts)
        summary = {"format_version": FORMAT_VERSION, "num_rows": len(counts), "num_tokens": int(counts.sum())}
        estimates = {
            "loss": estimate(by_row.tolist(), (0, math.inf)),
            "mean_token_accuracy": estimate(_linearised(correct, counts).tolist(), (0, 1)),
        }
        return summary | estimates, by_row

    def _sums(self, policy: "Policy") -> "np.ndarray":
        """[rows, 3]: each row's targets, the sum of their losses, and how many were the likeliest token."""
        import numpy as np
        import torch

        from burnish.distributed.mesh import Mesh
        from burnish.learner.memory import MemoryBudget
        from burnish.learner.micro_batches import MicroBatchRunner
        from burnish.model.memory.machine import Machine
        from burnish.model.memory.workload import MemoryOptions, Workload
        from burnish.objectives.loss import Head
        from burnish.runtime.progress import counted

        memory = MemoryBudget(policy, Workload(trains=False), MemoryOptions(), Machine.present(policy.device), Mesh())
        runner = MicroBatchRunner(policy, lambda _: policy, Mesh(), memory, 0, False, False)
        examples, rows = self._examples, range(len(self._examples))[: self._most]
        size, sums = _ROWS_AT_ONCE if examples.media_rows is None else _ROWS_WITH_MEDIA, np.zeros((len(rows), 3))
        for start in counted("evaluation", rows[::size]):
            owned = [(row, each) for row in rows[start : start + size] for each in examples[row] if len(each.at)]
            for row, sequence in owned:
                policy.check(sequence, self._rows.label(examples.row_numbers[row]))
            with torch.no_grad():
                found = runner.scores([(sequence,) for _, sequence in owned], Head(correct=True), "policy")
            for (row, sequence), scores in zip(owned, found, strict=True):
                assert scores.correct is not None
                sums[row] += len(sequence.at), -float(scores.logprobs.sum()), float(scores.correct.sum())
        return sums


def _linearised(sums: "np.ndarray", counts: "np.ndarray") -> "np.ndarray":
    """Values for the rows, with the mean over tokens as their mean, and that ratio's variance (the delta method)."""
    ratio = sums.sum() / counts.sum()
    values: np.ndarray = ratio + (sums - ratio * counts) / counts.mean()
    return values
