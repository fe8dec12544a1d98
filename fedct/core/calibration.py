"""One-shot learning (CoreDiff's eq. 10): fit a blend on half of one slice, and judge it on the other half."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from fedct.core.imaging import chequerboard
from fedct.core.inference import Blend
from fedct.core.physics.noise import (
    FIRST_NOISE_RING,
    PATCH_PX,
    flat_places,
    noise_spectrum,
    patches_at,
    ring_shares,
)
from fedct.errors import InputError

_LEAST_GAIN = 0.01  # a smaller one is chance


Loss = Callable[[Tensor], Tensor]
"""From blend weights (K,), in float64, to a differentiable number."""
CalibrationObjective = Callable[[Tensor, Tensor], list[Loss]]
"""From candidates (K, H, W) and the normal-dose slice to two losses that share none of the candidates' pixels:
one to fit and one to judge by. NaN marks padding."""


@dataclass(frozen=True)
class Fit:
    blend: Blend
    kept: bool
    loss_before: float | None
    loss_after: float | None
    notes: tuple[str, ...] = ()


def fit_blend(
    candidates_hu: Tensor, normal_hu: Tensor, schedule: tuple[int, ...], objective: CalibrationObjective
) -> Fit:
    fitted, judged = objective(candidates_hu, normal_hu)
    default = (*[0.0] * (len(candidates_hu) - 1), 1.0)
    weights = _minimise_on_simplex(fitted, len(candidates_hu))
    before, after = (float(judged(torch.tensor(w, dtype=torch.float64))) for w in (default, weights))
    kept = after < (1 - _LEAST_GAIN) * before
    return Fit(Blend(schedule, weights if kept else ()), kept, before, after)


def fidelity(candidates_hu: Tensor, normal_hu: Tensor) -> list[Loss]:
    """The RMS error against a paired slice, in HU."""

    def within(mask: Tensor) -> Loss:
        errors_hu = (candidates_hu - normal_hu)[:, mask].double()
        errors_hu = errors_hu[:, errors_hu.isfinite().all(0)]
        if not errors_hu.numel():
            raise InputError("The slices hold too little besides padding. Choose a slice through the body.")
        products = errors_hu @ errors_hu.T / errors_hu.shape[1]
        return lambda weights: (weights @ products @ weights + 1e-9).sqrt()

    return [within(mask) for mask in chequerboard(*normal_hu.shape)[1]]


def texture(candidates_hu: Tensor, normal_hu: Tensor) -> list[Loss]:
    """How far the noise spectrum in flat tissue lies from the normal dose's, in HU. It needs no pair."""
    halves, normal_places = _flat_halves(candidates_hu[-1]), flat_places(normal_hu[None])
    if not all(len(places) for places in (*halves, normal_places)):
        raise InputError(
            "The slices show too little even soft tissue to compare their noise. "
            "Choose slices through the liver, the heart or a uniform phantom."
        )
    target = noise_spectrum(patches_at(normal_hu[None], normal_places)).sqrt()
    shares = ring_shares(normal_hu.device)

    def at(places: Tensor) -> Loss:
        patches = patches_at(candidates_hu[:, None], places)
        shared = torch.stack([torch.stack([noise_spectrum(a, b) for a in patches]) for b in patches]).double()

        def loss(weights: Tensor) -> Tensor:
            amplitude = torch.einsum("a,abr,b->r", weights, shared, weights).clamp(min=1e-9).sqrt()
            return ((shares * (amplitude - target).square())[FIRST_NOISE_RING:].sum() + 1e-9).sqrt()

        return loss

    return [at(places) for places in halves]


def _flat_halves(hu: Tensor) -> tuple[Tensor, Tensor]:
    """Flat patches that do not overlap, dealt out in turn. On a chequerboard, all might lie on one colour."""
    places, rest_hu = flat_places(hu[None]), hu.clone()
    apart = torch.zeros(len(places), dtype=torch.bool)
    for index, (_, row, column) in enumerate(places.tolist()):
        patch_hu = rest_hu[row : row + PATCH_PX, column : column + PATCH_PX]
        if not patch_hu.isnan().any():
            apart[index] = True
            patch_hu.fill_(torch.nan)
    places = places[apart]
    return places[::2], places[1::2] if len(places) > 1 else flat_places(rest_hu[None])[:1]


def _minimise_on_simplex(loss: Loss, count: int) -> tuple[float, ...]:
    """With exact gradients, a dozen evaluations do what the paper spends 3,000 Adam steps on."""
    start = np.full(count, 1 / count)
    scale = float(loss(torch.tensor(start))) or 1.0

    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.tensor(point, requires_grad=True)
        value = loss(weights) / scale
        return value.item(), torch.autograd.grad(value, weights)[0].numpy()

    sum_is_one = {"type": "eq", "fun": lambda point: point.sum() - 1, "jac": np.ones_like}
    options = {"maxiter": 40, "ftol": 1e-6}
    found = minimize(
        value_and_gradient, start, jac=True, method="SLSQP", bounds=[(0, 1)] * count,
        constraints=sum_is_one, options=options,
    ).x.clip(0, 1)  # fmt: skip
    return tuple((found / found.sum()).tolist())
