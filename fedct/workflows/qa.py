"""The physics acceptance test of what `denoise` would apply."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from fedct.core.hardware import precision_name
from fedct.core.protocol import Degradation, Protocol
from fedct.dicom.series import Series
from fedct.errors import InputError
from fedct.metrics.acceptance.acceptance import REPEATS, judge, require_sound
from fedct.metrics.acceptance.checks import Tolerances
from fedct.metrics.acceptance.stacks import PHANTOM_MM, Simulator, UniformPhantom, restoring, untouched
from fedct.metrics.acceptance.targets import cut
from fedct.progress import Progress, silent
from fedct.settings import parse_settings, read_settings
from fedct.storage.atomic_write import require_unused
from fedct.storage.home import private_folder
from fedct.workflows.denoiser import Choice, Denoiser
from fedct.workflows.derived_series import Images
from fedct.workflows.holdings import choose_site
from fedct.workflows.qa_report import Conditions, QaReport, write_report
from fedct.workflows.qa_scans import anatomy_stacks, find_patients, phantom_series, scanned_phantom

log = logging.getLogger(__name__)

_SWAPPED_NOISE_RATIO = 1.1


def qa(
    output: Path | str | None = None,
    *,
    site: str | None = None,
    method: str | None = None,
    model: Path | str | None = None,
    calibration: Path | str | None = None,
    calibrated: bool = True,
    steps: int | None = None,
    precision: str = "auto",
    device: str = "auto",
    data: Path | str | None = None,
    dose_fraction: float = 0.25,
    phantom: Images | None = None,
    normal_phantom: Images | None = None,
    tolerances: Path | str | Mapping[str, Any] | None = None,
    repeats: int = REPEATS,
    seed: int = 0,
    progress: Progress = silent,
) -> QaReport:
    """Test a model and write the report, by default into the site's folder.

    Lesions go into the held-out patients of `data`, or else into generated ones. `phantom` is a low-dose scan
    of a uniform phantom, in place of the simulated one.
    """
    require_sound(dose_fraction, repeats, seed)
    if normal_phantom is not None and phantom is None:
        raise InputError("--normal-phantom stands beside a low-dose scan. Name that with --phantom.")
    if output is not None:
        require_unused(Path(output), folder=True)
    folder, now = choose_site(site, model), datetime.now(UTC)
    if method is None and model is None and calibration is None and len(folder.models()) == 1:
        method = folder.models()[0].stem
    denoiser = Denoiser(
        site=site,
        method=method,
        model=model,
        calibration=calibration,
        calibrated=calibrated,
        steps=steps,
        precision=precision,
        device=device,
    )
    low, normal = (
        None if one is None else phantom_series(one, progress) for one in (phantom, normal_phantom)
    )
    degradation = denoiser.choose(low.protocol if low else None).model.method.degradation
    if low and degradation == "cone_beam":
        raise InputError(
            "A cone-beam model is tested on the simulator alone, where the true HU are known. Leave --phantom out."
        )
    limits = _tolerances(tolerances, degradation)

    patients = None if data is None else find_patients(Path(data), folder, degradation, progress)
    protocols = {
        one: _worsened(one, degradation, dose_fraction) for one in (patients.series if patients else [])
    }
    choice, series = _choose(denoiser, low, protocols, degradation)
    series = series[:repeats]
    log.info("Testing %s.", choice)

    reach = choice.model.method.context_slices
    simulator = Simulator(dose_fraction, degradation, reach, seed)
    uniform, normal_uniform = _phantoms(low, normal, simulator, repeats)
    anatomy = anatomy_stacks(series, simulator, repeats) if series else simulator.generated_anatomy(repeats)
    restore = restoring(choice.restorer, choice.blend)
    result = judge(restore, uniform, normal_uniform, anatomy, degradation, limits, progress)

    whose = "generated patients"
    if patients:
        kind = "held-out patient(s)" if patients.held_out else "patient(s) on whom the model may have trained"
        if patients.held_out and model is not None:
            kind = "patient(s) whom training holds out by default, though this model may have seen them"
        whose = f"{len({one.patient for one in series})} {kind}"
    conditions = Conditions(
        method=choice.model.method.name,
        model_id=choice.model.id,
        applied=str(choice),
        calibration=_calibration_text(choice),
        precision=precision_name(choice.restorer.precision),
        degradation=degradation,
        dose_fraction=None if degradation == "cone_beam" else dose_fraction,
        phantom=f"scanned with {low.protocol}" if low else f"simulated water, {PHANTOM_MM:g} mm wide",
        anatomy=whose,
        seed=seed,
        created=now.isoformat(timespec="seconds"),
    )
    place = Path(output or private_folder(folder.path) / "qa" / f"{now:%Y%m%d-%H%M%S}-{choice.model.id}")
    write_report(report := QaReport(conditions, limits, result, place))
    return report


def _tolerances(given: Path | str | Mapping[str, Any] | None, degradation: Degradation) -> Tolerances:
    from_file = isinstance(given, Path | str)
    values = read_settings(Path(given)) if isinstance(given, Path | str) else dict(given or {})
    usual = asdict(Tolerances.usual(degradation))
    return parse_settings(Tolerances, usual | values, str(given) if from_file else "The tolerances")


def _worsened(series: Series, degradation: Degradation, dose_fraction: float) -> Protocol:
    cone_beam = degradation == "cone_beam"
    return replace(series.protocol, cone_beam=True) if cone_beam else series.protocol.at_dose(dose_fraction)


def _choose(
    denoiser: Denoiser, phantom: Series | None, protocols: dict[Series, Protocol], degradation: Degradation
) -> tuple[Choice, list[Series]]:
    """One model and calibration for the whole report, and the patients' series that would get them.

    The phantom's protocol decides, or else the first of the patients' that has a calibration.
    """
    choices = {protocol: denoiser.choose(protocol) for protocol in dict.fromkeys(protocols.values())}
    fitting = [one for one, choice in choices.items() if choice.model.method.degradation == degradation]
    fitting.sort(key=lambda one: not ((entry := choices[one].entry) and entry[1].protocol.matches(one)))
    protocol = phantom.protocol if phantom else next(iter(fitting), None)
    choice = denoiser.choose(protocol)
    if protocol:
        choice.announce(protocol)
    alike = [one for one, own in protocols.items() if str(choices[own]) == str(choice)]
    return choice, alike or list(protocols)


def _calibration_text(choice: Choice) -> str:
    if choice.entry:
        return f"made for {choice.entry[1].protocol}"
    if choice.stored:
        return f"none: {len(choice.stored)} stored for other scans than these; --calibration tests one"
    return "none"


def _phantoms(
    low: Series | None, normal: Series | None, simulator: Simulator, repeats: int
) -> tuple[UniformPhantom, UniformPhantom | None]:
    if low is None:
        simulated = simulator.water_phantom(repeats)
        return simulated, simulated.at_normal_dose()
    scanned = scanned_phantom(low, simulator.slices // 2, repeats)
    if normal is None:
        return scanned, None
    reference = scanned_phantom(normal, 0, repeats)
    low_hu, normal_hu = _central_noise_hu(scanned), _central_noise_hu(reference)
    if normal_hu > _SWAPPED_NOISE_RATIO * low_hu:
        raise InputError(
            f"The normal-dose phantom has {normal_hu:.0f} HU of noise and the low-dose one {low_hu:.0f} HU. "
            "Swap --phantom and --normal-phantom."
        )
    return scanned, reference


def _central_noise_hu(phantom: UniformPhantom) -> float:
    centre, size_px = phantom.circle.centre, int(phantom.circle.radius_px)
    return float(np.mean([cut(untouched(stack.hu), [centre], size_px).std() for stack in phantom.stacks]))
