"""One-shot learning (CoreDiff's eq. 10): fit a blend on half of one slice, and judge it on the other half."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from fedct.core.inference import Blend
from fedct.core.physics.noise import FIRST_NOISE_RING, flat_places, noise_spectrum, patches_at, ring_shares
from fedct.errors import InputError

_BLOCK_PX = 64
_LEAST_GAIN = 0.01  # a smaller one is chance


@dataclass(frozen=True)
class Region:
    """Every other block of a chequerboard, so that both halves cover all of the anatomy."""

    mask: Tensor  # (H, W)
    block_px: int


Loss = Callable[[Tensor], Tensor]
"""From blend weights (K,), in float64, to a differentiable number."""
CalibrationObjective = Callable[[Tensor, Tensor, Region], Loss]
"""From candidates (K, H, W), the normal-dose slice and a region, to the loss there. NaN marks padding."""


@dataclass(frozen=True)
class Fit:
    blend: Blend
    kept: bool
    loss_before: float
    loss_after: float


def fit_blend(
    candidates_hu: Tensor, normal_hu: Tensor, schedule: tuple[int, ...], objective: CalibrationObjective
) -> Fit:
    rows, columns = candidates_hu.shape[1:]
    block_px = max(1, min(_BLOCK_PX, rows // 2, columns // 2))
    even = (torch.arange(rows)[:, None] // block_px + torch.arange(columns) // block_px) % 2 == 0
    fitted, judged = (objective(candidates_hu, normal_hu, Region(half, block_px)) for half in (even, ~even))

    default = Blend.uncalibrated(schedule)
    weights = _minimise_on_simplex(fitted, len(candidates_hu))
    before, after = (float(judged(torch.tensor(w, dtype=torch.float64))) for w in (default.weights, weights))
    kept = after < (1 - _LEAST_GAIN) * before
    return Fit(Blend(schedule, weights) if kept else default, kept, before, after)


def fidelity(candidates_hu: Tensor, normal_hu: Tensor, region: Region) -> Loss:
    """The RMS error against a paired slice, in HU."""
    errors_hu = (candidates_hu - normal_hu)[:, region.mask].double()
    errors_hu = errors_hu[:, errors_hu.isfinite().all(0)]
    if not errors_hu.numel():
        raise InputError("The slices hold too little besides padding. Choose a slice through the body.")
    products = errors_hu @ errors_hu.T / errors_hu.shape[1]
    return lambda weights: (weights @ products @ weights + 1e-9).sqrt()


def texture(candidates_hu: Tensor, normal_hu: Tensor, region: Region) -> Loss:
    """How far the noise spectrum in flat tissue lies from the normal dose's, in HU. It needs no pair."""
    places = flat_places(candidates_hu[-1].masked_fill(~region.mask, torch.nan)[None])
    normal_places = flat_places(normal_hu[None])
    if not len(places) or not len(normal_places):
        raise InputError(
            "The slices show too little even soft tissue to compare their noise. "
            "Choose slices through the liver, the heart or a uniform phantom."
        )
    target = noise_spectrum(patches_at(normal_hu[None], normal_places)).sqrt()
    patches = patches_at(candidates_hu[:, None], places)
    shared = torch.stack([torch.stack([noise_spectrum(a, b) for a in patches]) for b in patches]).double()
    shares = ring_shares(normal_hu.device)

    def loss(weights: Tensor) -> Tensor:
        amplitude = torch.einsum("a,abr,b->r", weights, shared, weights).clamp(min=1e-9).sqrt()
        return ((shares * (amplitude - target).square())[FIRST_NOISE_RING:].sum() + 1e-9).sqrt()

    return loss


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
