"""The choice of tokens as a few fused kernels, once they have matched the plain function."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from burnish.kernels.attention import Unsupported
from burnish.model.backbone import Projection
from burnish.model.kernels import falling_back
from burnish.sampling.choice import SamplingTensors, choose

_Choice = tuple[Tensor, Tensor]
_LOGPROB_TOLERANCE = 1e-3


def choose_from_head(project: Projection, output: Tensor, settings: SamplingTensors, uniforms: Tensor) -> _Choice:
    """From the [R, V] output of the model's head."""
    return choose(project.finish(output.float()), settings, uniforms)


class CompiledChoice:
    """Each set of sampling features is compiled for any number of rows, and checked, when it is first used."""

    def __init__(self, project: Projection) -> None:
        self._project = project
        self._functions: dict[tuple[bool, ...], Callable[..., _Choice]] = {}

    def __call__(self, output: Tensor, settings: SamplingTensors, uniforms: Tensor) -> _Choice:
        if settings.features not in self._functions:
            self._functions[settings.features] = self._checked(output, settings, uniforms)
        return self._run(self._functions[settings.features], output, settings, uniforms)

    def _run(
        self, function: Callable[..., _Choice], output: Tensor, settings: SamplingTensors, uniforms: Tensor
    ) -> _Choice:
        for tensor in (output, uniforms, *settings):
            if tensor is not None:
                torch._dynamo.mark_dynamic(tensor, 0)
        return function(self._project, output, settings, uniforms)

    def _checked(self, output: Tensor, settings: SamplingTensors, uniforms: Tensor) -> Callable[..., _Choice]:
        """On random logits, since the rows that a step is first tried on are idle, and all alike."""
        generator = torch.Generator(output.device).manual_seed(0)
        arguments = torch.empty_like(output).normal_(std=3, generator=generator), settings, uniforms
        compiled = torch.compile(choose_from_head, dynamic=False, fullgraph=True)
        with falling_back("The choice of tokens is not compiled, so sampling is slower"):
            (tokens, logprobs), (plain_tokens, plain_logprobs) = (
                self._run(function, *tree_map_only(Tensor, Tensor.clone, arguments))
                for function in (compiled, choose_from_head)
            )
            # Rounding moves a few draws in a thousand to a neighbouring token, and a fault moves nearly all.
            right = (tokens == plain_tokens) & ((logprobs - plain_logprobs).abs() <= _LOGPROB_TOLERANCE)
            if (count := int((~right).sum())) > len(right) // 2:
                raise Unsupported(f"{count} of {len(right)} rows differ")
            return compiled
        return choose_from_head
