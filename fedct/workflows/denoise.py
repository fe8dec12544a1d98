"""Apply a model to DICOM series."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fedct.core.hardware import choose_device, precision_name
from fedct.core.inference import Blend, Restorer
from fedct.core.methods.registry import DEFAULT_METHOD
from fedct.core.volume import Hu
from fedct.dicom.read_series import Series
from fedct.dicom.write_series import Derivation
from fedct.errors import InputError
from fedct.progress import Progress, silent, tracked
from fedct.storage.calibration_file import (
    Calibration,
    load_calibration,
    matching_calibration,
    site_calibrations,
)
from fedct.storage.home import SiteFolder
from fedct.storage.model_file import Model, stated_id
from fedct.workflows.derived_series import Images, check_output, series_in, write_outputs
from fedct.workflows.holdings import calibrations_of, choose_models, choose_site

log = logging.getLogger(__name__)

_Stored = tuple[Path, Calibration]


@dataclass(frozen=True)
class DenoisedSeries:
    source: Path  # the first slice
    output: Path
    slices: int
    calibration: Path | None


@dataclass(frozen=True)
class Denoised:
    method: str
    model_id: str
    precision: str
    series: list[DenoisedSeries]
    skipped: list[tuple[Path, str]]  # with the reason


def denoise(
    images: Images,
    output: Path | str,
    *,
    site: str | None = None,
    method: str | None = None,
    model: Path | str | None = None,
    calibration: Path | str | None = None,
    calibrated: bool = True,
    steps: int | None = None,
    precision: str = "auto",
    device: str = "auto",
    progress: Progress = silent,
) -> Denoised:
    """Write a denoised copy of every CT series in `images`.

    Each series gets the calibration made for its protocol, if there is one and `calibrated` is true.
    A `calibration` file applies to all of them.
    """
    check_output(Path(output))
    if calibration is not None and not calibrated:
        raise InputError("--calibration and --uncalibrated contradict each other. Give one of them.")
    forced = None if calibration is None else (Path(calibration), load_calibration(Path(calibration)))
    folder = choose_site(site, model)
    found = series_in(images, progress)
    series = [one for one in found.series if not one.denoised]
    if not series:
        raise InputError(
            f"fedct has already denoised {found.series[0].paths[0].parent}. Name the original scan."
        )
    done = [(one.paths[0].parent, "fedct has already denoised it") for one in found.series if one.denoised]
    for entry in done:
        log.warning("Skipped %s: %s.", *entry)
    if method is None and model is None:
        method = forced[1].method if forced else _calibrated_method(folder, series if calibrated else [])
    (chosen,) = choose_models(folder, model, method)
    schedule = chosen.method.schedule(steps)
    if forced:
        _require_fit(forced, chosen, steps)
    stored = calibrations_of(chosen, folder) if calibrated and not forced else []
    stored = [entry for entry in stored if steps is None or entry[1].blend.schedule == schedule]
    restorer = Restorer(chosen.method, choose_device(device), precision)

    log.info("Denoising with %s, model %s.", chosen.method.name, chosen.id)
    used: list[_Stored | None] = []

    def derive(one: Series) -> tuple[Iterable[Hu], Derivation]:
        used.append(entry := _pick(forced, stored, one))
        blend = entry[1].blend if entry else Blend(schedule)
        if one.protocol.cone_beam and chosen.method.degradation != "cone_beam":
            log.warning("%s is a cone-beam scan, for which --method diffuce is made.", one.paths[0].parent)
        if chosen.method.degradation == "cone_beam" and not one.protocol.cone_beam:
            log.warning(
                "Nothing marks %s as a cone-beam scan. On a CT, this model can shift the HU.",
                one.paths[0].parent,
            )
        weights = "/".join(f"{weight:.3f}" for weight in blend.weights)
        state = (
            f"calibrated for {entry[1].objective} ({weights or 'aligned'})"
            if entry and entry[1].kept
            else "uncalibrated"
        )
        text = (
            f"Denoised by fedct: {chosen.method.name} model {chosen.id}, {len(blend.schedule)} steps, {state}"
        )
        slices_hu = restorer.restore(one.read, one.adjoins, blend)
        return tracked(slices_hu, "Denoising", len(one), progress), Derivation(chosen.method.name, text)

    places = write_outputs(series, Path(output), derive)
    written = [
        DenoisedSeries(one.paths[0], place, len(one), entry[0] if entry else None)
        for one, place, entry in zip(series, places, used, strict=True)
    ]
    return Denoised(
        chosen.method.name, chosen.id, precision_name(restorer.precision), written, [*found.skipped, *done]
    )


def _calibrated_method(site: SiteFolder, series: list[Series]) -> str:
    """The method that was last calibrated for these series. Where several or none were, the default."""
    held = {stated_id(path) for path in site.models()}
    stored, chosen = [entry for _, entry in site_calibrations(site) if entry.model_id in held], set()
    for one in series:
        matches = [entry for entry in stored if entry.protocol.matches(one.protocol)]
        names = {entry.method for entry in matches if entry.created == matches[0].created}
        chosen.add(names.pop() if len(names) == 1 else DEFAULT_METHOD)
    if len(chosen) > 1:
        raise InputError(
            f"The input holds series for {' and '.join(sorted(chosen))}, by their calibrations. "
            "Denoise them apart, or choose one with --method."
        )
    return chosen.pop() if chosen else DEFAULT_METHOD


def _require_fit(forced: _Stored, model: Model, steps: int | None) -> None:
    path, calibration = forced
    if calibration.model_id != model.id:
        raise InputError(
            f"{path} was fitted for model {calibration.model_id}, but this is model {model.id}. "
            "Calibrate this model, or name the other with --model."
        )
    if steps not in (None, fitted := len(calibration.blend.schedule)):
        raise InputError(f"{path} was fitted on {fitted} steps, not {steps}. Leave --steps out.")


def _pick(forced: _Stored | None, stored: list[_Stored], series: Series) -> _Stored | None:
    protocol = series.protocol
    entry = forced or matching_calibration(stored, protocol, series.patient)
    if entry is None:
        others = any(one.protocol.matches(protocol) for _, one in stored)
        log.info(
            "Using no calibration for %s%s.", protocol, ": its alignments are to other patients" * others
        )
    elif not entry[1].suits(series.patient):
        log.warning(
            "Using calibration %s, which holds another patient's shading. The HU may be far off.", entry[0]
        )
    elif entry[1].protocol.matches(protocol):
        log.info("Using calibration %s for %s.", entry[0], protocol)
    else:
        log.warning(
            "Using calibration %s across protocols: made for %s, applied to %s.",
            entry[0],
            entry[1].protocol,
            protocol,
        )
    return entry
