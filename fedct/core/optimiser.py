"""Muon for convolution kernels, and Adam for everything else.

Muon (Jordan et al., 2024) steps along the orthogonalised momentum, so that weak directions learn as fast as
strong ones. torch's own takes only matrices and always computes in bfloat16, which many CPUs only emulate.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from fedct.core.replay import Replay

_MOMENTUM = 0.9
_KERNEL_STEP = 0.6  # the RMS of a kernel's update, in learning rates
_FEWEST_CHANNELS = 4  # layers that touch the image itself do better with Adam


class Optimiser:
    def __init__(self, parameters: Iterable[nn.Parameter], precision: torch.dtype, muon: bool) -> None:
        self._precision, self._replay = precision, Replay()
        self._states = {value: _first_state(value, muon) for value in parameters}

    def state(self) -> dict[str, Tensor]:
        """All that later steps depend on, named by each parameter's position."""
        states = enumerate(self._states.values())
        return {f"{index}/{name}": tensor for index, own in states for name, tensor in own.items()}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        own = self.state()
        for key, saved in state.items():
            own[key].copy_(saved)

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        grads = {value: value.grad for value in self._states if value.grad is not None}
        kernels = [value for value in grads if "momentum" in self._states[value]]
        others = [value for value in grads if "momentum" not in self._states[value]]
        self._adam(others, [grads[value] for value in others], learning_rate)
        if kernels:
            self._muon(kernels, [grads[value] for value in kernels], learning_rate)

    def _adam(self, values: list[nn.Parameter], grads: list[Tensor], learning_rate: float) -> None:
        """As a function, because torch's class takes a second to import its compiler."""
        means, squares, steps = (
            [self._states[value][name] for value in values] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        adam(
            list(values),
            grads,
            means,
            squares,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=_MOMENTUM,
            beta2=0.99,
            lr=learning_rate,
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )

    def _muon(self, kernels: list[nn.Parameter], grads: list[Tensor], learning_rate: float) -> None:
        momenta = [self._states[kernel]["momentum"] for kernel in kernels]
        torch._foreach_lerp_(momenta, grads, 1 - _MOMENTUM)
        updates = self._replay.run(None, self._directions, torch._foreach_lerp(grads, momenta, _MOMENTUM))
        for kernel, update in zip(kernels, updates, strict=True):
            longer_side = max(len(kernel), kernel.numel() // len(kernel))
            kernel.sub_(update, alpha=_KERNEL_STEP * learning_rate * longer_side**0.5)

    def _directions(self, *aheads: Tensor) -> list[Tensor]:
        rows = [one.permute(0, 2, 3, 1) for one in aheads]  # channels-last: no copy below
        return [
            orthogonalised(one.flatten(1), self._precision).reshape(one.shape).permute(0, 3, 1, 2)
            for one in rows
        ]


def _first_state(value: nn.Parameter, muon: bool) -> dict[str, Tensor]:
    """With the parameter's strides, since fused Adam walks memory in order."""
    if muon and value.ndim == 4 and min(value.shape[:2]) >= _FEWEST_CHANNELS:
        return {"momentum": torch.zeros_like(value)}
    return {
        "step": value.new_zeros(()),
        "exp_avg": torch.zeros_like(value),
        "exp_avg_sq": torch.zeros_like(value),
    }


def orthogonalised(matrix: Tensor, precision: torch.dtype) -> Tensor:
    """The matrix with its singular values pushed to about 1, by Muon's quintic Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T, precision).T
    x = (matrix / matrix.norm().clamp(min=1e-20)).to(precision)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
