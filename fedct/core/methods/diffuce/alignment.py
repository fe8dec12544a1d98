"""One-slice alignment: a correction of the HU, then a local change to the bridge's adapter.

Each is kept only if the final image gains on pixels that it did not fit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedct.core.hounsfield import AIR_HU, BODY_HU
from fedct.core.hu_correction import HuCorrection, Peaks, corrected, fit_to_pair, fit_to_peaks
from fedct.core.imaging import chequerboard, field_of_view, resized
from fedct.core.methods.diffuce.constraints import BONE_HU
from fedct.core.methods.diffuce.latent_path import LatentPath
from fedct.core.methods.diffuce.losses import bridge_loss
from fedct.core.methods.method import Aligned, Alignment, Restore
from fedct.core.physics.cone_beam import ConeBeam, pseudo_cbct
from fedct.errors import InputError

# A pair shows what the model leaves wrong, so its correction follows the model, unless the shading is beyond it.
# A correction from the peaks is less sure, and goes first, where the model can still mend it.
BEFORE, AFTER = "hu_before", "hu_after"
_SHARE_KEY, _BRIDGE_KEY = "shading_share", "bridge"
_BRIDGE_STEPS, _BRIDGE_RATE = 30, 3e-3
_WIDEST_TRAINED_HU = 1000.0  # under wider shading, the model takes dark tissue for lung, and smooths it
_STRENGTHS = (0.5, 1.0)
_BLOCK_MM = 40.0
_LEAST_GAIN, _LEAST_GAIN_HU = 0.05, 2.0
# Of the model's own shading correction, with a handicap. That correction follows the changes from slice to
# slice, which one slice cannot judge, so half of it is kept unless another share is clearly better.
_SHARES = {0.5: 1.0, 0.0: 1.15, 1.0: 1.15}


@dataclass(frozen=True)
class _Judge:
    """Compares (H, W) results with a registered CT."""

    ct_hu: Tensor
    region: Tensor

    def error_hu(self, hu: Tensor, low_hu: float = BODY_HU, high_hu: float = torch.inf) -> float:
        chosen = self.region & (self.ct_hu > low_hu) & (self.ct_hu <= high_hu)
        return float((hu - self.ct_hu)[chosen].abs().mean().nan_to_num(0))

    def prefers(self, hu: Tensor, before_hu: Tensor) -> bool:
        after, before = self.error_hu(hu), self.error_hu(before_hu)
        spared = all(
            self.error_hu(hu, *span)
            <= (1 + 2 * _LEAST_GAIN) * self.error_hu(before_hu, *span) + 5 * _LEAST_GAIN_HU
            for span in ((BONE_HU, torch.inf), (-torch.inf, BODY_HU))
        )
        return spared and after < min((1 - _LEAST_GAIN) * before, before - _LEAST_GAIN_HU)


def shading_share(alignment: Alignment) -> float:
    return sum(alignment.get(_SHARE_KEY, (1.0,)))


def bridge_shifts(path: LatentPath, alignment: Alignment) -> dict[str, Tensor]:
    if _BRIDGE_KEY not in alignment:
        return {}
    adapter = _adapter(path)
    if len(alignment[_BRIDGE_KEY]) != sum(b.numel() for b in adapter.values()):
        raise InputError("The calibration's latent alignment is damaged. Calibrate again.")
    parts = path.backbone.prompts.new_tensor(alignment[_BRIDGE_KEY]).split(
        [b.numel() for b in adapter.values()]
    )
    return {name: part.view(b.shape) for (name, b), part in zip(adapter.items(), parts, strict=True)}


def align(
    path: LatentPath,
    overview: Callable[[Tensor], Tensor],
    hu: Tensor,
    ct_hu: Tensor,
    paired: bool,
    pixel_mm: float,
    restore: Restore,
) -> Aligned:
    """Both slices are (H, W), with NaN for padding. A paired CT lies on the other's grid."""
    if not ((hu > BODY_HU).any() and (ct_hu > BODY_HU).any()):
        raise InputError("A slice shows nothing but air. Choose slices through the patient.")
    fit = _correct_by_pair(hu, ct_hu, pixel_mm, restore) if paired else _correct_by_peaks(hu, ct_hu, restore)
    if not (path.settings.diffusion and path.settings.bridge):
        return fit
    correction = fit.alignment
    if not paired:  # a pair made from the CT teaches the site's anatomy, though not its scanner
        rng = torch.Generator().manual_seed(0)
        hu, correction = pseudo_cbct(ct_hu, pixel_mm, ConeBeam.draw(1, rng), rng), {}
    inside, (fitted, judged) = _inside(hu, ct_hu), _halves(hu, pixel_mm)
    device = path.backbone.prompts.device
    aligned_hu = corrected(_batch(hu), field_of_view(_batch(hu)), correction.get(BEFORE))
    # The CT stands in only where it is fitted, so that nothing of the judged pixels is learnt.
    target_hu = torch.where(inside & fitted, _batch(ct_hu), aligned_hu)
    shifts = _fit_bridge(
        path, overview(aligned_hu.to(device)), overview(target_hu.to(device)), inside & fitted
    )

    judge = _Judge(ct_hu, inside & judged)
    before_hu, after_hu = (restore(hu, correction | extra)[-1] for extra in ({}, shifts))
    if not judge.prefers(after_hu, before_hu):
        return replace(fit, notes=(*fit.notes, "Latent alignment: no gain, so not kept."))
    gain = judge.error_hu(after_hu) / judge.error_hu(before_hu)
    note = f"Latent alignment: kept, for {1 - gain:.0%} less error{'' if paired else ' on a simulated pair'}."
    loss_after = judge.error_hu(after_hu) if paired else fit.loss_after
    return Aligned(fit.alignment | shifts, fit.loss_before, loss_after, (*fit.notes, note))


def _correct_by_pair(hu: Tensor, ct_hu: Tensor, pixel_mm: float, restore: Restore) -> Aligned:
    """Cross-validated: each half of the slice is corrected by a fit to the other."""
    judge, halves = _Judge(ct_hu, _inside(hu, ct_hu)), _halves(hu, pixel_mm)
    if not (judge.region & (ct_hu > BODY_HU)).any():
        raise InputError("The slices share no part of a body. Choose a slice through the patient.")
    inside = field_of_view(_batch(hu))
    _, clear_hu, global_hu = restore(hu, {})

    def fits(image_hu: Tensor) -> list[HuCorrection]:
        """To each half, and to the whole."""
        parts = [(judge.region & part)[None, None] for part in (*halves, judge.region)]
        return [fit_to_pair(_batch(image_hu), _batch(ct_hu), inside, part, pixel_mm) for part in parts]

    # Each has a handicap, both halves' results, and the alignment.
    options: list[tuple[float, list[Tensor], Alignment]] = []
    *crossed, whole = fits(hu)
    if whole.highest_hu - whole.lowest_hu > _WIDEST_TRAINED_HU:
        for strength in _STRENGTHS:
            results_hu = [restore(hu, {BEFORE: one.stored(strength)})[1] for one in crossed]
            options.append((1.0, results_hu, {BEFORE: whole.stored(strength), _SHARE_KEY: (0.0,)}))
    else:
        for share, handicap in _SHARES.items():
            *crossed, whole = fits(image_hu := torch.lerp(clear_hu, global_hu, share))
            for strength in _STRENGTHS:
                results_hu = [
                    corrected(_batch(image_hu), inside, one.stored(strength))[0, 0] for one in crossed
                ]
                options.append((handicap, results_hu, {AFTER: whole.stored(strength), _SHARE_KEY: (share,)}))

    judged = [(handicap, first.where(halves[1], second), one) for handicap, (first, second), one in options]
    judged.sort(key=lambda option: option[0] * judge.error_hu(option[1]))
    before_hu = judge.error_hu(global_hu)
    for _, result_hu, alignment in judged:
        if judge.prefers(result_hu, global_hu):
            _, slope, low_hu, high_hu, *_ = alignment.get(BEFORE) or alignment[AFTER]
            note = f"HU correction: kept, with slope {slope:.2f} and a field from {low_hu:+.0f} to {high_hu:+.0f} HU."
            return Aligned(alignment, before_hu, judge.error_hu(result_hu), (note,))
    return Aligned(
        {}, before_hu, judge.error_hu(judged[0][1]), ("HU correction: no clear gain, so not kept.",)
    )


def _correct_by_peaks(hu: Tensor, ct_hu: Tensor, restore: Restore) -> Aligned:
    """Without a pair, the only check is a tissue that the fit did not use."""
    ct, candidates_hu = Peaks.of(_batch(ct_hu)), restore(hu, {})
    # Streaks and noise blur the peaks, so they are read without them.
    correction = fit_to_peaks(Peaks.of(_batch(candidates_hu[1])), ct)
    if correction is None or ct.fat_hu is None or ct.tissue_hu is None:
        note = "HU correction: not fitted, because a slice shows no clear peaks of air, fat and soft tissue."
        return Aligned({}, None, None, (note,))
    before, after = (
        Peaks.of(_batch(candidates_hu[-1])),
        Peaks.of(_batch(restore(hu, {BEFORE: correction.stored()})[-1])),
    )
    if before.fat_hu is None or before.tissue_hu is None or after.fat_hu is None or after.tissue_hu is None:
        return Aligned({}, None, None, ("HU correction: not kept, because no peak of fat can check it.",))
    before_hu, after_hu = abs(before.fat_hu - ct.fat_hu), abs(after.fat_hu - ct.fat_hu)
    if (
        after_hu > before_hu - 10
        or abs(after.tissue_hu - ct.tissue_hu) > abs(before.tissue_hu - ct.tissue_hu) + 5
    ):
        return Aligned({}, before_hu, after_hu, ("HU correction: no clear gain on fat, so not kept.",))
    note = (
        f"HU correction: kept, with slope {correction.slope:.2f} and offset {correction.lowest_hu:+.0f} HU."
    )
    note += " Only fat checks it, so it is unverified."
    return Aligned({BEFORE: correction.stored()}, before_hu, after_hu, (note,))


def _fit_bridge(path: LatentPath, image: Tensor, target_image: Tensor, fitted: Tensor) -> Alignment:
    shifts = {name: torch.zeros_like(b, requires_grad=True) for name, b in _adapter(path).items()}
    optimiser, rng = (
        torch.optim.Adam(shifts.values(), _BRIDGE_RATE),
        torch.Generator(image.device).manual_seed(0),
    )
    with torch.no_grad():
        target = path.encode(target_image)
    cells = resized(fitted[None, None].float(), target.shape[-1]).to(image.device) > 0.5
    with torch.enable_grad():
        for _ in range(_BRIDGE_STEPS):
            optimiser.zero_grad()
            bridged = torch.where(cells, path.bridged(image, shifts), target)
            bridge_loss(path, bridged, target, rng).sum().backward(inputs=list(shifts.values()))
            optimiser.step()
    return {_BRIDGE_KEY: tuple(torch.cat([shift.reshape(-1) for shift in shifts.values()]).tolist())}


def _adapter(path: LatentPath) -> dict[str, Tensor]:
    return {name: value for name, value in path.bridge.encoder.named_parameters() if "lora_B" in name}


def _inside(hu: Tensor, ct_hu: Tensor) -> Tensor:
    return field_of_view(hu) & ~hu.isnan() & ~ct_hu.isnan()


def _halves(hu: Tensor, pixel_mm: float) -> list[Tensor]:
    return chequerboard(hu.shape[0], hu.shape[1], round(_BLOCK_MM / pixel_mm))[1]


def _batch(hu: Tensor) -> Tensor:
    return hu.nan_to_num(AIR_HU)[None, None]
