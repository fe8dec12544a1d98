"""Calibrate a site's models on one degraded and one normal slice."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fedct.core.hardware import choose_device
from fedct.core.inference import Restorer
from fedct.core.pairing import slice_noise_hu
from fedct.errors import InputError
from fedct.storage.atomic_write import require_unused, write_file
from fedct.storage.calibration_file import Calibration, save_calibration
from fedct.storage.home import SiteFolder
from fedct.storage.model_file import Model
from fedct.storage.vgg_weights import DEFAULT_VGG
from fedct.workflows.fit_slice import OBJECTIVES, CalibrationSlices, Fitted, fit_alignment, fit_weights
from fedct.workflows.holdings import choose_models, choose_site
from fedct.workflows.picture import picture

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calibrated:
    calibration: Calibration
    path: Path
    picture: Path
    noise_hu: dict[str, float | None]  # in flat tissue: input, uncalibrated, calibrated, normal_dose
    notes: tuple[str, ...]


def calibrate(
    low_dose: Path | str,
    normal_dose: Path | str,
    *,
    unpaired: bool = False,
    slice_number: int | None = None,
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
        _check_output(Path(output))

    slices = CalibrationSlices.read(Path(low_dose), Path(normal_dose), slice_number)
    if len(models) > 1 and (output is not None or slices.low.protocol.cone_beam):
        kind = "cone_beam" if slices.low.protocol.cone_beam else "low_dose"
        models = [one for one in models if one.method.degradation == kind][:1]
        if not models:
            raise InputError(
                f"None of the site's models is made for {kind.replace('_', '-')} CT. Choose one with --method."
            )
        log.info("Fitting %s alone, which is made for this kind of slice.", models[0].method.name)
    if objective and all(one.method.degradation == "cone_beam" for one in models):
        raise InputError(f"{models[0].method.name} is aligned by its error in HU. Leave --objective out.")

    # All are fitted before any is saved, so that an error leaves nothing behind.
    fits = []
    for one in models:
        restorer, schedule = Restorer(one.method, chosen_device), one.method.schedule(steps)
        if one.method.degradation == "cone_beam":
            fits.append(fit_alignment(slices, restorer, schedule, unpaired, insist=len(models) == 1))
        else:
            fits.append(fit_weights(slices, restorer, schedule, unpaired, objective, vgg or DEFAULT_VGG))
    now = datetime.now(UTC)
    return [_save(one, fitted, slices, folder, output, now) for one, fitted in zip(models, fits, strict=True)]


def _save(
    model: Model,
    fitted: Fitted,
    slices: CalibrationSlices,
    site: SiteFolder,
    output: Path | str | None,
    now: datetime,
) -> Calibrated:
    fit, name = fitted.fit, model.method.name
    calibration = Calibration(
        *(name, model.id, slices.low.protocol, fit.blend, fitted.objective, fitted.paired, fit.kept),
        *(fit.loss_before, fit.loss_after, slices.patients),
        now.isoformat(timespec="microseconds"),
    )
    images_hu = {"input": slices.low_hu, "uncalibrated": fitted.before_hu, "calibrated": fitted.after_hu}
    noise_hu = {key: slice_noise_hu(hu, fitted.before_hu) for key, hu in images_hu.items()}
    noise_hu["normal_dose"] = slice_noise_hu(fitted.normal_hu, fitted.before_hu if fitted.paired else None)
    panels = {
        _caption(key, noise_hu[key]): hu.numpy()
        for key, hu in (images_hu | {"normal_dose": fitted.normal_hu}).items()
    }

    path = Path(output or site.calibrations / f"{name}-{now:%Y%m%d-%H%M%S-%f}.json")
    write_file(path.with_suffix(".png"), picture([panels]))
    save_calibration(path, calibration)
    return Calibrated(calibration, path, path.with_suffix(".png"), noise_hu, fit.notes)


def _check_output(output: Path) -> None:
    require_unused(output)
    if output.suffix.lower() == ".png":
        raise InputError(f"{output} is the name that the picture gets. Name a .json file.")
    require_unused(output.with_suffix(".png"))


def _caption(name: str, noise_hu: float | None) -> str:
    return name.replace("_", " ").capitalize() + ("" if noise_hu is None else f", noise {noise_hu:.1f} HU")
