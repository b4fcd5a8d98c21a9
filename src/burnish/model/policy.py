"""A loaded and checked model, which a learner trains and a sampler reads."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from burnish.errors import InputError
from burnish.kernels.attention import present_attention, routed
from burnish.kernels.head import TeacherStates, score_in_chunks
from burnish.kernels.selection import PLAIN, Forwards, Kernels, disagreement, tolerance
from burnish.kernels.tree import build_tree
from burnish.model.backbone import backbone_of
from burnish.model.checks import Capabilities, check_model
from burnish.model.hardware import free_memory, precision_name
from burnish.model.hooks import all_modules, hooked_modules
from burnish.model.layers import NO_SAVINGS, ActivationSavings, attached, decoder_layers, recomputed, tower_layers
from burnish.model.layouts import Inputs, Layout, row_inputs, tree_inputs
from burnish.model.load import base_model
from burnish.model.media import VisionInputs, footprint, identity
from burnish.model.memory.limits import head_rows
from burnish.model.memory.tiling import TiledForward
from burnish.model.memory.tokenwise import tokenwise_modules
from burnish.model.memory.trained_rows import trained_row_forwards
from burnish.model.rope import RopeScaling, stated_threshold
from burnish.model.weights import Weights
from burnish.objectives.loss import Head, Scores, upload
from burnish.runtime.logs import log
from burnish.sequence import IntArray, Prompt, Sequence, widened

_LAYOUT_NOTES = {
    "tree": "one prefix tree, without padding",
    "packed": "one pack, without padding",
    "rows": "rows of similar length",
}


@dataclass(frozen=True)
class Scored:
    scores: Scores
    router_loss: Tensor | None
    num_computed: int  # tokens that went through the model, padding aside


class Policy:
    """Runs a model on sequences of token ids, in its fastest exact layout unless `layout` names another."""

    sharded = False  # whether a forward pass needs the other ranks
    defers_reduction = False  # whether sharded weights keep their gradients whole until a step's last micro-batch
    idle_memory = 0  # that a sampler may keep while a learner trains
    replica_bytes = 0  # of the whole copy that a sharded model has made to sample from
    bytes_per_token: int | None = None  # of activations, where a trial pass cannot measure them

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        *,
        layout: Layout | None = None,
        frozen: bool = False,
        quiet: bool = False,
        device: torch.device | None = None,
        weights: Weights | None = None,
        unsharded: Any = None,
    ) -> None:
        self.model = model
        # Its modules as they were before any sharding. Their parameters may be on the meta device.
        self.unsharded_model = model if unsharded is None else unsharded
        self.dtype = dtype
        self.device: torch.device = device or model.device
        self.version = 0
        self.weights = weights or Weights(model, dtype, frozen=frozen)
        self.partial: list[nn.Parameter] = []  # masters of which each tensor-parallel rank has part of the gradient
        self._selected, self._asked_layout = "policy", layout
        self.kernels = PLAIN
        self.spare_memory = free_memory(self.device)  # for a sampler, until a learner plans otherwise
        self.layers = decoder_layers(base_model(model))
        self._towers = tower_layers(base_model(model))
        self._tokenwise = cache(partial(tokenwise_modules, base_model(model)))
        self._trained_rows = trained_row_forwards(model, self.device)
        self.vision = VisionInputs(model, dtype, self.device)
        self.max_positions = _position_limit(model)
        self.rope = RopeScaling(model)
        self._stated_threshold = stated_threshold(model.config.get_text_config())
        with self.running(own_attention=True):
            self.capabilities = self._check_capabilities()
        self.capabilities.require(layout)
        self.vocab_size = self.backbone.vocab_size
        self.chunk_rows = head_rows(self.vocab_size, self.device.type)
        if not quiet:
            self._announce()

    def _check_capabilities(self) -> Capabilities:
        self.backbone = backbone_of(self.model)
        return check_model(self.backbone)

    def _announce(self) -> None:
        obstacle = self.capabilities.obstacles.get("tree")
        because = f", because {obstacle}" if obstacle and not self._asked_layout else ""
        precision = precision_name(self.dtype) + ("" if self.dtype == torch.float32 else " with fp32 masters")
        log.info(f"Computing on {self.device} in {precision}. Layout: {_LAYOUT_NOTES[self.layout]}{because}.")
        if not (self.backbone.splits or self.backbone.scalar):
            log.info("This model's head cannot be run apart from it, so the full logits are built.")

    @property
    def layout(self) -> Layout:
        return "rows" if self.vision.needs_rows else self._asked_layout or self.capabilities.fastest_layout

    def under(self, weights: str) -> Self:
        """Return the same model, computing with the snapshot of this name."""
        view = copy.copy(self)
        view._selected = weights
        return view

    def whole(self) -> "Policy":
        """Return a policy with the present weights that this process can run by itself."""
        return self

    def export(self, *, frozen: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Yield each parameter by name, whole and in the precision of computing. All ranks must read it together."""
        for name, tensor in self.weights.export(self._selected, self.device, frozen=frozen):
            yield name, tensor.to(self.dtype) if self.sharded and tensor.is_floating_point() else tensor

    @contextmanager
    def running(self, *, dropout: bool = False, own_attention: bool = False) -> Iterator[None]:
        """Ready the model for forward and backward passes.

        `own_attention` leaves it its own attention, whatever the layout.
        """
        was_training = self.model.training
        self.model.train(dropout)
        try:
            attention = nullcontext() if own_attention else self.fast_attention()
            place = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
            rows = attached("forward", self._trained_rows)
            with place, self.weights.using(self._selected), attention, rows, self.kernels.compiler_settings():
                yield
        finally:
            self.model.train(was_training)

    def fast_attention(self) -> AbstractContextManager[None]:
        """Give the model the attention that the layout needs, inside `running` with its own."""
        return nullcontext() if self.layout == "rows" else routed(self.model)

    @property
    def mlps(self) -> list[nn.Module]:
        """The layers' MLPs that can run in tiles. The first to ask pays for a trial on a small copy of the model."""
        return self._tokenwise().mlps

    @contextmanager
    def saving(self, savings: ActivationSavings) -> Iterator[None]:
        """Apply `savings` to the passes within this. A vision tower is recomputed if any layer is."""
        layers = (self._towers if savings.recomputed else []) + self.layers[: savings.recomputed]
        forwards = recomputed(layers, partial(present_attention, self.model), offloaded=savings.offloaded)
        with attached("forward", forwards), attached("forward", self._tiled(savings.mlp_tile)):
            yield

    def _tiled(self, tokens: int) -> Forwards:
        """Return tiled forwards for the MLPs, and for the norms, whose fp32 copies only a compiled layer avoids."""
        if not tokens:
            return {}
        found, numbers = self._tokenwise(), tokens * self.model.config.get_text_config().hidden_size
        compiled = {module for layer in self.kernels.forwards for module in all_modules(layer)}
        modules = found.mlps + [norm for norm in found.norms if norm not in compiled]
        # A program's hook on a part of one would see tiles, and could keep no gradient through them.
        unhooked = [module for module in modules if hooked_modules(module).keys() <= {""}]
        return {module: TiledForward(module, numbers, compiled=module in compiled) for module in unhooked}

    def score(
        self,
        sequences: list[Sequence],
        head: Head,
        *,
        savings: ActivationSavings = NO_SAVINGS,
        router_loss: bool = False,
        teacher: TeacherStates | None = None,
    ) -> Scored:
        """Make one forward pass, inside `running`."""
        hidden, nodes, router, num_computed = self.hidden_states(sequences, savings, router_loss)
        if self.backbone.scalar:
            values = hidden.index_select(0, upload(nodes, self.device))[:, 0].float()
            return Scored(Scores(torch.zeros_like(values), values=values), router, num_computed)
        pairs = nodes * self.vocab_size + np.concatenate([sequence.targets for sequence in sequences])
        inverse, listed = None, head.candidates or head.within_candidates
        if teacher is None and not listed:  # sequences that share a token and its target share the head's work
            pairs, inverse = np.unique(pairs, return_inverse=True)
        rows, targets = upload(np.stack(np.divmod(pairs, self.vocab_size)), self.device)
        scores = score_in_chunks(
            self.backbone.project,
            hidden.index_select(0, rows),
            targets,
            head,
            rows=self.chunk_rows,
            scorer=self.kernels.scorer,
            candidates=upload(_candidates(sequences, head), self.device) if listed else None,
            teacher=teacher,
        )
        if inverse is not None:
            spread = upload(inverse, self.device)
            scores = scores.map(lambda values: values.index_select(0, spread))
        return Scored(scores, router, num_computed)

    def backward(self, value: Tensor, *, last: bool = True, media: bool = False) -> None:
        """Add to the masters' gradients. `last` marks a step's last micro-batch, and `media` images on any rank."""
        value.backward()

    @torch.no_grad()
    def teacher_states(self, sequences: list[Sequence], savings: ActivationSavings = NO_SAVINGS) -> TeacherStates:
        """Compute the hidden states at the scored positions, for a student's forward pass to be compared with."""
        with self.running():
            return TeacherStates(self.scored_hidden(sequences, savings), self.teacher_head())

    def teacher_head(self) -> Callable[[Tensor], Tensor]:
        """Return the head with the present weights, for use while the model computes with others."""

        def project(hidden: Tensor) -> Tensor:
            with self.weights.using(self._selected):
                return self.backbone.project(hidden)

        return project

    def scored_hidden(self, sequences: list[Sequence], savings: ActivationSavings = NO_SAVINGS) -> Tensor:
        hidden, nodes, _, _ = self.hidden_states(sequences, savings)
        return hidden.index_select(0, upload(nodes, self.device))

    def hidden_states(
        self, sequences: list[Sequence], savings: ActivationSavings = NO_SAVINGS, router_loss: bool = False
    ) -> tuple[Tensor, IntArray, Tensor | None, int]:
        """Return [T, H] hidden states, the row of each scored position, the router's loss, and the tokens computed."""
        prompts, lengths = [context(s, whole=router_loss) for s in sequences], self._lengths(sequences)
        inputs, paths, num_computed = self.lay_out(prompts, self.kernels, lengths=lengths)
        with attached("forward", self.kernels.forwards), self.saving(savings):
            hidden, router = self.backbone(inputs, router_loss=router_loss)
        nodes = np.concatenate([path[sequence.at] for sequence, path in zip(sequences, paths, strict=True)])
        return hidden, nodes, router, num_computed

    def lay_out(
        self,
        prompts: list[Prompt],
        kernels: Kernels = PLAIN,
        layout: Layout | None = None,
        lengths: list[int] | None = None,
    ) -> tuple[Inputs, list[IntArray], int]:
        """Build a forward pass's inputs. Also returns where each prompt's tokens are, and how many are computed.

        `lengths` are those of the whole sequences, if the prompts are only their beginnings.
        """
        layout, lengths = layout or self.layout, lengths or self._lengths(prompts)
        if layout == "rows":
            inputs, paths = row_inputs([prompt.tokens for prompt in prompts], self.device)
            num_computed = sum(map(len, paths))
        else:
            scales = list(map(self.rope.scaled_for, lengths))
            tree = build_tree(list(map(identity, prompts)), share=layout == "tree", kinds=scales)
            inputs = tree_inputs(tree.padded(kernels.length(len(tree))), self.device, kernels.attention)
            paths, num_computed = tree.paths, len(tree)
        if lengths:
            spread = np.zeros(tuple(inputs.tokens.shape), dtype=np.int64)
            spread.flat[np.concatenate(paths)] = np.repeat(lengths, list(map(len, paths)))
            inputs = replace(inputs, lengths=spread)
        return self.vision.add_media(inputs, prompts, paths), paths, num_computed

    def _lengths(self, texts: list[Sequence] | list[Prompt]) -> list[int]:
        """Count the positions that each text takes. The list is empty unless the model scales by that."""
        return [len(t.tokens) + self.vision.offset(Prompt(t.tokens, t.media)) for t in texts] if self.rope else []

    def footprint(self, sequence: Sequence, *, whole: bool) -> IntArray:
        """Return a key for each token's worth of memory. Sequences share the work on a beginning with equal keys."""
        keys = footprint(context(sequence, whole=whole))
        for length in self._lengths([sequence]):
            keys = keys ^ (self.rope.scaled_for(length) << 32)
        return keys

    @torch.no_grad()
    def check_media(self, prompt: Prompt, what: str, layout: Layout | None = None) -> None:
        """Try the first media in rows and in `layout`, since some models attend to images by rules of their own."""
        self.vision.check(prompt, what)
        if not self._needs_media_trial(prompt, layout):
            return
        prompt = prompt.first(prompt.media[0].stop + 1)
        with self.running(own_attention=True):
            expected = self.backbone(self.lay_out([prompt], layout="rows")[0])[0][prompt.media[0].start :]
        try:
            with self.running(own_attention=True), routed(self.model):
                found = self.backbone(self.lay_out([prompt], layout=layout)[0])[0][prompt.media[0].start :]
            self.vision.needs_rows = not disagreement(found, expected) <= tolerance(self.dtype)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a model that was not written for this may fail in any way
            self.vision.needs_rows = True
        if self.vision.needs_rows:
            log.info(f"Layout: {_LAYOUT_NOTES['rows']}, because this model attends to images by rules of its own.")

    def _needs_media_trial(self, prompt: Prompt, layout: Layout | None) -> bool:
        return bool(prompt.media) and (layout or self.layout) != "rows" and self.vision.needs_rows is None

    def check(self, sequence: Sequence, what: str) -> None:
        if not len(sequence.tokens):
            raise InputError(f"{what} has no tokens. Leave it out.")
        for tokens in (sequence.tokens, sequence.targets, sequence.candidates):
            if tokens is not None:
                self.check_tokens(tokens, what)
        self.check_length(len(context(sequence).tokens), what)
        self.check_media(context(sequence), what)

    def check_tokens(self, tokens: IntArray, what: str) -> None:
        """Refuse ids that the model has no row for; on a GPU they would end in a device-side assert."""
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < self.vocab_size:
            wrong = tokens[(tokens < 0) | (tokens >= self.vocab_size)][0]
            raise InputError(
                f"{what} holds the token id {wrong}, but the model's ids end at {self.vocab_size - 1}. "
                "Use the model's own tokenizer."
            )

    def check_length(self, length: int, what: str) -> None:
        if length > self._stated_threshold and not self.rope:
            raise InputError(
                f"{what} has {length} tokens. Past {self._stated_threshold}, this model's own code rescales the "
                "positions of a whole batch. Shorten it, or use transformers' class for the model."
            )
        if self.max_positions is not None and length > self.max_positions:
            raise InputError(
                f"{what} has {length} tokens, but the model has {self.max_positions} positions. Shorten it."
            )


def context(sequence: Sequence, *, whole: bool = False) -> Prompt:
    """Return the tokens that some scored position depends on. Later ones, such as a final stop, need no computing."""
    prompt = Prompt(sequence.tokens, sequence.media)
    return prompt if whole else prompt.first(sequence.at.max(initial=0) + 1)


def _candidates(sequences: list[Sequence], head: Head) -> IntArray:
    found = [sequence.candidates for sequence in sequences if sequence.candidates is not None]
    if not head.candidates and len(found) == len(sequences):  # as sets, they may differ in size
        width = max(ids.shape[1] for ids in found)
        found = [widened(ids, sequence.targets, width) for ids, sequence in zip(found, sequences, strict=True)]
    if len(found) < len(sequences) or len({ids.shape[1] for ids in found}) > 1:
        raise InputError("The loss scores candidates: give every Sequence the same number of them for each target.")
    return np.concatenate(found)


def _position_limit(model: Any) -> int | None:
    """Return the context length of a model that looks positions up in a table. Others can run past theirs."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    words = model.get_input_embeddings()
    tables = [m for m in base_model(model).get_decoder().modules() if isinstance(m, nn.Embedding) and m is not words]
    return limit if limit and any(limit <= table.num_embeddings <= limit + 2 for table in tables) else None
