"""Check two slices against each other, and fit one model on them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedct.core.calibration import CalibrationObjective, Fit, fidelity, fit_blend, texture
from fedct.core.inference import Blend, Restorer
from fedct.core.methods.method import Alignment
from fedct.core.pairing import same_anatomy, slice_noise_hu
from fedct.core.perceptual import Perceptual
from fedct.core.registration import LEAST_OVERLAP, register, same_outline
from fedct.core.volume import Hu, context_indices
from fedct.dicom.pair_series import matching_slices
from fedct.dicom.read_series import slice_in_series
from fedct.dicom.series import Series
from fedct.errors import InputError
from fedct.storage.vgg_weights import load_vgg

log = logging.getLogger(__name__)

OBJECTIVES = ("fidelity", "texture", "perceptual")
_SAME_PLACE_MM = 5.0


@dataclass(frozen=True)
class CalibrationSlices:
    low: Series  # low-dose or cone-beam
    index: int
    low_hu: Tensor
    normal: Series
    normal_index: int
    normal_hu: Tensor

    @property
    def patients(self) -> tuple[str, ...]:
        return tuple(
            sorted({key for one in (self.low, self.normal) for key in (one.patient, one.sure_patient)})
        )

    @classmethod
    def read(cls, low_path: Path, normal_path: Path, slice_number: int | None = None) -> CalibrationSlices:
        """Of a file with many slices, the middle one or the one numbered; of a second, the one at its place."""
        (low, index), (normal, normal_index) = slice_in_series(low_path), slice_in_series(normal_path)
        if slice_number is not None:
            frames = [1 + header.frame if header.frame is not None else None for header in low.headers]
            if slice_number not in frames:
                held = "one slice" if frames[0] is None else f"slices 1 to {len(frames)}"
                raise InputError(f"{low_path} holds {held}. Correct --slice, or leave it out.")
            index = frames.index(slice_number)
        if normal.headers[0].frame is not None:
            normal_index = dict(matching_slices(low, normal)).get(index, normal_index)
        elif low.headers[0].frame is not None and slice_number is None:
            index = dict(matching_slices(normal, low)).get(normal_index, index)
        for series in (low, normal):
            if series.denoised:
                raise InputError(f"fedct has denoised the slice in {series.place}. Give the original.")
        low_hu, normal_hu = torch.from_numpy(low.read(index)), torch.from_numpy(normal.read(normal_index))
        if torch.equal(low_hu.nan_to_num(), normal_hu.nan_to_num()):
            raise InputError(
                "Both files hold the same image. Give one degraded slice and one of a routine CT."
            )
        if normal.protocol.cone_beam:
            raise InputError(
                f"{normal_path} is a cone-beam slice, but the reference must be a CT. Check the order."
            )
        return cls(low, index, low_hu, normal, normal_index, normal_hu)


@dataclass(frozen=True)
class Fitted:
    fit: Fit
    objective: str
    paired: bool
    before_hu: Tensor
    after_hu: Tensor
    normal_hu: Tensor  # on the other slice's grid, if paired


def fit_weights(
    slices: CalibrationSlices,
    restorer: Restorer,
    schedule: tuple[int, ...],
    unpaired: bool,
    objective: str | None,
    vgg: str,
) -> Fitted:
    paired, low = _is_pair(slices, unpaired), slices.low
    objective = objective or ("fidelity" if paired else "texture")
    if objective == "fidelity" and not paired:
        raise InputError(
            "The fidelity objective compares pixels, but these slices are not a pair. "
            "Give the same slice at both doses, or choose --objective texture or perceptual."
        )
    loss = _objective(objective, vgg, restorer.device)
    candidates_hu = candidates_of(restorer, schedule, low.read, low.adjoins, slices.index)
    fit = fit_blend(candidates_hu, slices.normal_hu, schedule, loss)
    return Fitted(fit, objective, paired, candidates_hu[-1], fit.blend.mix(candidates_hu), slices.normal_hu)


def candidates_of(
    restorer: Restorer,
    schedule: tuple[int, ...],
    read: Callable[[int], Hu],
    adjoins: tuple[bool, ...],
    index: int,
) -> Tensor:
    """(K, H, W) on the CPU: what a calibration can blend for one slice of a series."""
    context_hu = np.stack([read(n) for n in context_indices(adjoins, index, restorer.method.context_slices)])
    return restorer.candidates(torch.from_numpy(context_hu)[None], schedule)[0].cpu()


def fit_alignment(
    slices: CalibrationSlices, restorer: Restorer, schedule: tuple[int, ...], unpaired: bool, insist: bool
) -> Fitted:
    """With `insist`, slices that are meant as a pair and do not register are refused."""
    ct_hu, paired = slices.normal_hu, False
    if not unpaired:
        moved_hu, overlap = register(slices.low_hu, slices.low.spacing_mm, ct_hu, slices.normal.spacing_mm)
        paired = overlap >= LEAST_OVERLAP
        if not paired and _at_one_place(slices) and same_outline(slices.low_hu, moved_hu):
            log.info(
                "The organs have moved between the two scans, so the slices are paired by their outline."
            )
            paired = True
        if paired:
            ct_hu = moved_hu
        elif insist:
            raise InputError(
                f"The slices do not register: their edges correlate by {overlap:.2f}, and a pair's by "
                f"{LEAST_OVERLAP} or more. Choose the CT slice at the same place{_partner(slices)}, or add --unpaired."
            )

    def restore(hu: Tensor, alignment: Alignment) -> Tensor:
        return restorer.candidates(hu[None, None], schedule, alignment)[0].cpu()

    pixel_mm = (slices.low if paired else slices.normal).spacing_mm[0]
    aligned = restorer.method.align(slices.low_hu, ct_hu, paired, pixel_mm, restore)
    kept = bool(aligned.alignment)
    blend = Blend(schedule, alignment=aligned.alignment)
    fit = Fit(blend, kept, aligned.loss_before, aligned.loss_after, aligned.notes)
    before_hu, after_hu = restore(slices.low_hu, {})[-1], blend.mix(restore(slices.low_hu, blend.alignment))
    return Fitted(fit, "MAE" if paired else "fat peak", paired, before_hu, after_hu, ct_hu)


def _at_one_place(slices: CalibrationSlices) -> bool:
    """As far as the headers tell. Positions compare only within one frame of reference or grid."""
    low, normal = slices.low, slices.normal
    comparable = low.frame_of_reference == normal.frame_of_reference or matching_slices(low, normal)
    apart_mm = abs(low.positions_mm[slices.index] - normal.positions_mm[slices.normal_index])
    return low.patient == normal.patient and (apart_mm <= _SAME_PLACE_MM or not comparable)


def _partner(slices: CalibrationSlices) -> str:
    index = dict(matching_slices(slices.low, slices.normal)).get(slices.index, slices.normal_index)
    return "" if index == slices.normal_index else f", which is {slices.normal.paths[index]}"


def _is_pair(slices: CalibrationSlices, unpaired: bool) -> bool:
    """Check the two slices against each other, and against what the user said of them."""
    low, low_hu, normal, normal_hu = slices.low, slices.low_hu, slices.normal, slices.normal_hu
    if low.shape != normal.shape and not unpaired:
        raise InputError(
            f"The low-dose slice has {low.shape} pixels and the normal-dose one {normal.shape}, so they are no "
            "pair. Check the files, or add --unpaired."
        )
    alike = same_anatomy(low_hu, normal_hu, low.spacing_mm[0])
    low_noise_hu, normal_noise_hu = slice_noise_hu(low_hu), slice_noise_hu(normal_hu)
    # Between different patients, noise varies by more than between two doses of one.
    if low_noise_hu and normal_noise_hu and normal_noise_hu > (1.05 if alike else 1.25) * low_noise_hu:
        raise InputError(
            f"The low-dose slice has {low_noise_hu:.0f} HU of noise and the normal-dose one {normal_noise_hu:.0f}. "
            "Swap --ldct and --ndct, or choose a normal-dose slice with the same kernel and thickness."
        )
    if alike and unpaired:
        log.info("The slices look like a pair, and are treated as unpaired as you asked.")
    elif not alike and not unpaired:
        log.warning("The slices show different anatomy, so they are treated as unpaired.")
    if low.protocol.kernel != normal.protocol.kernel:
        log.warning("The slices' kernels differ: %r and %r.", low.protocol.kernel, normal.protocol.kernel)
    return alike and not unpaired


def _objective(name: str, vgg: str, device: torch.device) -> CalibrationObjective:
    if name == "perceptual":
        return Perceptual(load_vgg(vgg), device)
    return fidelity if name == "fidelity" else texture
