"""The few numbers of a stage that private training changes, and their gradient for each slice.

A small layer trains whole. Every other gets a gain and an offset for each output channel. The adapter lives in the
layers' own weights, so a model or an update that it has changed is an ordinary one.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from opacus.grad_sample.conv import compute_conv_grad_sample
from opacus.grad_sample.linear import compute_linear_grad_sample
from torch import Tensor, nn

from fedct.core.methods.method import Method, Objective, Stage
from fedct.core.slices import SlicePairs
from fedct.errors import InputError

_MOST_WHOLE_WEIGHTS = 256
_SAMPLERS: dict[type, Callable[..., dict[Tensor, Tensor]]] = {
    nn.Conv2d: compute_conv_grad_sample,
    nn.Linear: compute_linear_grad_sample,
}
_Module = nn.Conv2d | nn.ConvTranspose2d | nn.Linear


class _Layer:
    def __init__(self, modules: list[_Module], objective: Objective, whole: bool) -> None:
        """`modules` share one weight."""
        self.modules, self.weight, bias = modules, modules[0].weight, modules[0].bias
        self.whole = whole and type(modules[0]) in _SAMPLERS
        self.bias = bias if any(bias is value for value in objective.parameters.values()) else None
        self._channel_axis = int(isinstance(modules[0], nn.ConvTranspose2d))
        channels = self.weight.shape[self._channel_axis]
        self.sizes = [self.weight.numel() if self.whole else channels, 0 if self.bias is None else channels]

    def row_gradients(self, module: _Module, x: Tensor, y: Tensor, backprop: Tensor) -> Tensor:
        """(rows, numbers), from the layer's input, its output and the loss's gradient by that."""

        def summed(values: Tensor) -> Tensor:
            if isinstance(module, nn.Linear):
                return values.reshape(len(values), -1, values.shape[-1]).sum(1, dtype=torch.float32)
            return values.sum((2, 3)).float()

        offset = summed(backprop)
        if self.whole:
            # Opacus reads memory as if it were contiguous, and is silently wrong on a channels-last image.
            gradients = _SAMPLERS[type(module)](module, [x.contiguous()], backprop.contiguous())
            weight = gradients[module.weight].flatten(1).float()
        else:
            weight = summed(backprop * y) - (0 if module.bias is None else module.bias * offset)
        return weight if self.bias is None else torch.cat([weight, offset], 1)

    def apply(self, change: Tensor) -> None:
        weight, offset = change.split(self.sizes)
        if self.whole:
            self.weight += weight.view(self.weight.shape)
        else:
            self.weight.movedim(self._channel_axis, -1).mul_(1 + weight)
        if self.bias is not None:
            self.bias += offset


class _Tap(torch.autograd.Function):
    """Passes a layer's output on as it is, and gives `probe` the layer's gradient for each slice.

    Autograd then adds up the uses of a layer, and leaves out those that the loss does not depend on.
    """

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, probe: Tensor, x: Tensor | None, row_gradients: Callable[..., Tensor]
    ) -> Tensor:
        ctx.mark_dirty(y)
        ctx.save_for_backward(x, y)
        ctx.row_gradients, ctx.slices = row_gradients, len(probe)
        return y

    @staticmethod
    def backward(ctx: Any, backprop: Tensor) -> tuple[Tensor | None, ...]:
        rows = ctx.row_gradients(*ctx.saved_tensors, backprop)
        # A network may see several patches of each slice, which follow one another.
        return backprop, rows.unflatten(0, (ctx.slices, -1)).sum(1), None, None


class Adapter:
    def __init__(self, method: Method, stage: Stage) -> None:
        """Refuses a stage that cannot be private."""
        self._objectives, self._layers = (
            stage.objectives,
            [_layers(method, stage, one) for one in stage.objectives],
        )
        self.size = sum(sum(layer.sizes) for layers in self._layers for layer in layers)
        mixing = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in method.modules())
        if mixing or not all(self._layers):
            fault = "batch normalisation mixes patients" if mixing else "it has no layer to adapt"
            raise InputError(
                f"The stage {stage.name} of {method.name} cannot be private, as {fault}. It was not run."
            )

    def slice_gradients(self, batch: SlicePairs, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """(B, size), each part by its own objective's loss; and the first objective's losses, (B,)."""
        gradients: list[Tensor] = []
        losses, like = [], batch.reference_hu
        for objective, layers in zip(self._objectives, self._layers, strict=True):
            probes = [like.new_zeros(len(like), sum(layer.sizes), requires_grad=True) for layer in layers]
            with ExitStack() as hooks:
                for layer, probe in zip(layers, probes, strict=True):
                    layer.weight.requires_grad_(layer.whole)  # Opacus passes over a frozen layer
                    for module in layer.modules:
                        hooks.enter_context(module.register_forward_hook(partial(_tap, layer, probe)))
                losses.append(objective.loss(batch, rng))
            gradients += torch.autograd.grad(losses[-1].sum(), probes, materialize_grads=True)
        return torch.cat(gradients, 1), losses[0].detach()

    @torch.no_grad()
    def apply(self, change: Tensor) -> None:
        layers = [layer for layers in self._layers for layer in layers]
        for layer, part in zip(layers, change.split([sum(layer.sizes) for layer in layers]), strict=True):
            layer.apply(part)


def _layers(method: Method, stage: Stage, objective: Objective) -> list[_Layer]:
    users: dict[int, list[_Module]] = {id(value): [] for value in objective.parameters.values()}
    for module in method.modules():
        if isinstance(module, _Module) and id(module.weight) in users:
            users[id(module.weight)].append(module)
    return [
        _Layer(modules, objective, stage.adapters or modules[0].weight.numel() <= _MOST_WHOLE_WEIGHTS)
        for modules in users.values()
        if modules
    ]


def _tap(layer: _Layer, probe: Tensor, module: _Module, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return y
    return _Tap.apply(
        y, probe, inputs[0].detach() if layer.whole else None, partial(layer.row_gradients, module)
    )
