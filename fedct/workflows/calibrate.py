"""Calibrate a site's models on one low-dose and one normal-dose slice."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import torch
from torch import Tensor

from fedct.core.calibration import CalibrationObjective, fidelity, fit_blend, texture
from fedct.core.hardware import choose_device
from fedct.core.inference import Restorer
from fedct.core.pairing import same_anatomy, slice_noise_hu
from fedct.core.perceptual import Perceptual
from fedct.core.volume import context_indices
from fedct.dicom.read_series import Series, slice_in_series
from fedct.errors import InputError
from fedct.storage.atomic_write import require_unused, write_file
from fedct.storage.calibration_file import Calibration, save_calibration
from fedct.storage.vgg_weights import DEFAULT_VGG, load_vgg
from fedct.workflows.holdings import choose_models, choose_site
from fedct.workflows.picture import picture

log = logging.getLogger(__name__)

OBJECTIVES = ("fidelity", "texture", "perceptual")


@dataclass(frozen=True)
class Calibrated:
    calibration: Calibration
    path: Path
    picture: Path
    noise_hu: dict[str, float | None]  # in flat tissue: input, uncalibrated, calibrated, normal_dose


def calibrate(
    low_dose: Path | str,
    normal_dose: Path | str,
    *,
    unpaired: bool = False,
    objective: str | None = None,
    site: str | None = None,
    method: str | None = None,
    model: Path | str | None = None,
    output: Path | str | None = None,
    steps: int | None = None,
    vgg: str | None = None,
    device: str = "auto",
) -> list[Calibrated]:
    """Fit every model that the site holds. Without `output`, the results go where `denoise` looks for them."""
    if objective not in (None, *OBJECTIVES):
        raise InputError(f"There is no objective {objective!r}. Choose one of: {', '.join(OBJECTIVES)}.")
    folder, chosen_device = choose_site(site, model), choose_device(device)
    models = choose_models(folder, model, method)
    if output is not None:
        _check_output(Path(output), len(models))

    (low, index), (normal, normal_index) = slice_in_series(Path(low_dose)), slice_in_series(Path(normal_dose))
    low_hu, normal_hu = torch.from_numpy(low.read(index)), torch.from_numpy(normal.read(normal_index))
    paired = _is_pair(low, low_hu, normal, normal_hu, unpaired)
    objective = objective or ("fidelity" if paired else "texture")
    if objective == "fidelity" and not paired:
        raise InputError(
            "The fidelity objective compares pixels, but these slices are not a pair. "
            "Give the same slice at both doses, or choose --objective texture or perceptual."
        )
    loss = _objective(objective, vgg or DEFAULT_VGG, chosen_device)

    results = []
    for one in models:
        schedule = one.method.schedule(steps)
        context = low.volume(context_indices(low.adjoins, index, one.method.context_slices))
        restorer = Restorer(one.method, chosen_device)
        candidates_hu = restorer.candidates(torch.from_numpy(context.hu)[None], schedule)[0].cpu()
        fit = fit_blend(candidates_hu, normal_hu, schedule, loss)

        now = datetime.now(UTC)
        calibration = Calibration(
            *(one.method.name, one.id, low.protocol, fit.blend, objective, paired, fit.kept),
            *(fit.loss_before, fit.loss_after, tuple(sorted({low.patient, normal.patient}))),
            now.isoformat(timespec="microseconds"),
        )
        images_hu = {
            "input": low_hu,
            "uncalibrated": candidates_hu[-1],
            "calibrated": fit.blend.mix(candidates_hu),
        }
        noise_hu = {name: slice_noise_hu(hu, candidates_hu[-1]) for name, hu in images_hu.items()}
        noise_hu["normal_dose"] = slice_noise_hu(normal_hu, candidates_hu[-1] if paired else None)
        panels = {
            _caption(name, noise_hu[name]): hu.numpy()
            for name, hu in (images_hu | {"normal_dose": normal_hu}).items()
        }

        path = Path(output or folder.calibrations / f"{one.method.name}-{now:%Y%m%d-%H%M%S-%f}.json")
        write_file(path.with_suffix(".png"), picture([panels]))
        save_calibration(path, calibration)
        results.append(Calibrated(calibration, path, path.with_suffix(".png"), noise_hu))
    return results


def _check_output(output: Path, models: int) -> None:
    if models > 1:
        raise InputError(f"The site holds {models} models, but {output} takes one calibration. Add --method.")
    require_unused(output)
    if output.suffix.lower() == ".png":
        raise InputError(f"{output} is the name that the picture gets. Name a .json file.")
    require_unused(output.with_suffix(".png"))


def _is_pair(low: Series, low_hu: Tensor, normal: Series, normal_hu: Tensor, unpaired: bool) -> bool:
    """Check the two slices against each other, and against what the user said of them."""
    for series in (low, normal):
        if series.denoised:
            raise InputError(f"fedct has denoised the slice in {series.paths[0].parent}. Give the original.")
    if low.shape != normal.shape and not unpaired:
        raise InputError(
            f"The low-dose slice has {low.shape} pixels and the normal-dose one {normal.shape}, so they are no "
            "pair. Check the files, or add --unpaired."
        )
    if low.shape == normal.shape and torch.equal(low_hu.nan_to_num(), normal_hu.nan_to_num()):
        raise InputError(
            "--ldct and --ndct hold the same image. Give one low-dose and one normal-dose slice."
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


def _caption(name: str, noise_hu: float | None) -> str:
    return name.replace("_", " ").capitalize() + ("" if noise_hu is None else f", noise {noise_hu:.1f} HU")
