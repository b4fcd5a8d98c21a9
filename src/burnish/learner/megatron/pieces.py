"""Which part of each Hugging Face parameter this rank computes with, and where that lies in Megatron's model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from burnish.learner.megatron import support
from burnish.learner.megatron.lora import LowRank, add_terms
from burnish.learner.megatron.support import Split

_DIMENSIONS = {"outputs": 0, "inputs": 1}


@dataclass(frozen=True)
class Piece:
    source: nn.Parameter  # of the Hugging Face model
    target: nn.Parameter  # of Megatron's
    split: Split
    rank: int  # among the tensor-parallel ones
    ranks: int
    groups: int = 1  # the target's rows come in so many groups, of which this piece has the same rows in each
    start: int = 0

    @property
    def counts(self) -> bool:
        """Whether this rank's gradient is a term of the sum, and not a copy of the first rank's."""
        return self.split != "none" or self.rank == 0

    def views(self, whole: Tensor, local: Tensor) -> tuple[Tensor, Tensor]:
        """The same numbers in a tensor of the source's shape and in one of the target's."""
        if (dimension := _DIMENSIONS.get(self.split)) is not None:
            size = _share(whole.shape[dimension], self.ranks)
            whole = whole[(slice(None),) * dimension + (slice(self.rank * size, (self.rank + 1) * size),)]
        whole, local = (tensor.unflatten(0, (self.groups, len(tensor) // self.groups)) for tensor in (whole, local))
        return whole, local[:, self.start : self.start + whole.shape[1]]


def connect(model: Any, gpt: Any) -> list[Piece]:
    """Give `gpt` a term for each of the model's LoRA terms, and list the pieces of all that it holds."""
    pieces = []
    for target, split, sources, groups in _modules(model, gpt):
        plain = Piece(sources[0].weight, target.weight, split, gpt.tp_group.rank(), gpt.tp_group.size())
        widths = [_share(len(source.weight), plain.ranks if split == "outputs" else 1) for source in sources]
        starts = list(accumulate((width // groups for width in widths), initial=0))
        terms = {}
        for place, source in enumerate(sources):
            pieces.append(weight := replace(plain, source=source.weight, groups=groups, start=starts[place]))
            by_outputs: Split = "outputs" if split == "outputs" else "none"
            if getattr(source, "bias", None) is not None:
                pieces.append(replace(weight, source=source.bias, target=target.bias, split=by_outputs))
            if name := support.adapter_of(source):
                dropout = getattr(source.lora_dropout[name], "p", 0.0)
                term = terms[place] = LowRank(target, widths[place], source.r[name], source.scaling[name], dropout)
                by_inputs: Split = "inputs" if split == "inputs" else "none"
                pieces.append(replace(plain, source=source.lora_A[name].weight, target=term.a, split=by_inputs))
                pieces.append(replace(plain, source=source.lora_B[name].weight, target=term.b, split=by_outputs))
        if terms:
            add_terms(target, terms, widths, groups)
    return pieces


def _modules(model: Any, gpt: Any) -> Iterator[tuple[Any, Split, list[Any], int]]:
    """Each module of this stage with those that it stands for, and in how many groups it interleaves them."""
    config = gpt.config
    in_layer = {**support.LAYER, **(support.HEAD_NORMS if config.qk_layernorm else {})}
    pairs = [(layer, model.model.layers[layer.layer_number - 1], in_layer) for layer in gpt.decoder.layers]
    pairs += [(gpt, model, dict(support.FIRST_STAGE))] * gpt.pre_process
    pairs += [(gpt, model, dict(support.LAST_STAGE))] * gpt.post_process
    for ours, theirs, names in pairs:
        for name, (split, sources) in names.items():
            groups = config.num_query_groups // gpt.tp_group.size() if name == support.FUSED_BY_HEAD else 1
            yield ours.get_submodule(name), split, [theirs.get_submodule(source) for source in sources], groups


def _share(size: int, ranks: int) -> int:
    """Rounded up, since the ranks need not divide a vocabulary."""
    return -(-size // ranks)
