"""Muon for convolution kernels, and Adam for everything else.

Muon (Jordan et al., 2024) steps along the orthogonalised momentum, so that weak directions learn as fast as
strong ones. torch's own takes only matrices and always computes in bfloat16, which many CPUs only emulate.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_KERNEL_STEP = 0.6  # the RMS of a kernel's update, in learning rates
_FEWEST_CHANNELS = 4  # layers that touch the image itself do better with Adam


class Optimiser:
    def __init__(self, parameters: Iterable[nn.Parameter], precision: torch.dtype, muon: bool) -> None:
        self._precision, self._parameters = precision, list(parameters)
        self._momenta: dict[nn.Parameter, Tensor] = {}
        others = []
        for value in self._parameters:
            if muon and value.ndim == 4 and min(value.shape[:2]) >= _FEWEST_CHANNELS:
                self._momenta[value] = torch.zeros_like(value)
            else:
                others.append(value)
        self._adam = torch.optim.Adam([{"params": others}], betas=(0.9, 0.99), fused=True)

    def state(self) -> dict[str, Tensor]:
        """All that later steps depend on, named by each parameter's position."""
        state: dict[str, Tensor] = {}
        for index, value in enumerate(self._parameters):
            own = {"momentum": self._momenta[value]} if value in self._momenta else self._adam.state[value]
            state |= {f"{index}/{name}": tensor for name, tensor in own.items()}
        return state

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        for key, saved in state.items():
            index, name = key.split("/")
            value = self._parameters[int(index)]
            # Fused Adam walks memory in order, so a moment needs its parameter's strides.
            tensor = (
                saved.to(value.device, copy=True) if name == "step" else torch.empty_like(value).copy_(saved)
            )
            if name == "momentum":
                self._momenta[value] = tensor
            else:
                self._adam.state[value][name] = tensor

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        self._adam.param_groups[0]["lr"] = learning_rate
        self._adam.step()
        for kernel, momentum in self._momenta.items():
            if kernel.grad is None:
                continue
            momentum.lerp_(kernel.grad, 1 - _MOMENTUM)
            ahead = kernel.grad.lerp(momentum, _MOMENTUM).permute(0, 2, 3, 1)  # channels-last: no copy below
            update = orthogonalised(ahead.flatten(1), self._precision)
            size = _KERNEL_STEP * learning_rate * max(update.shape) ** 0.5
            kernel.permute(0, 2, 3, 1).sub_(update.reshape(ahead.shape), alpha=size)


def orthogonalised(matrix: Tensor, precision: torch.dtype) -> Tensor:
    """The matrix with its singular values pushed to about 1, by Muon's quintic Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T, precision).T
    x = (matrix / matrix.norm().clamp(min=1e-20)).to(precision)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
