"""Score a model on a site's held-out patients, beside the untouched input."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from fedct.core.inference import Blend, Restorer
from fedct.core.methods.method import Method
from fedct.core.volume import Hu, Volume
from fedct.errors import InputError
from fedct.metrics.scores import DEFAULT_WINDOW_HU, Scores, mean_scores, score_slice
from fedct.storage.calibration_file import matching_calibration
from fedct.storage.home import SiteFolder
from fedct.storage.model_file import Model
from fedct.workflows.holdings import calibrations_of
from fedct.workflows.prepare_series import HeldOut

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SiteScores:
    patients: int
    input: Scores
    restored: Scores
    window_hu: tuple[float, float] = DEFAULT_WINDOW_HU


@dataclass(frozen=True)
class CalibratedScores:
    patients: int
    input: Scores
    uncalibrated: Scores
    calibrated: Scores
    protocol_matched: bool  # false if a calibration was applied to another protocol than its own
    window_hu: tuple[float, float] = DEFAULT_WINDOW_HU


def score_model(method: Method, held_out: Sequence[HeldOut], device: torch.device) -> SiteScores | None:
    """None if no patient is held out."""
    if not held_out:
        return None
    restorer = Restorer(method, device)
    restored = _mean_over_patients(held_out, lambda low, one: _restore(restorer, low, one, None))
    return SiteScores(_patients(held_out), _input_scores(held_out), restored)


def score_calibrated(
    site: SiteFolder, model: Model, held_out: Sequence[HeldOut], device: torch.device
) -> CalibratedScores:
    """Score each series with its protocol's calibration, or else the newest; never one fitted on that patient."""
    calibrations = calibrations_of(model, site)
    if not calibrations:
        raise InputError(
            f"Site {site.name} has not calibrated its newest model. Run 'fedct calibrate' first."
        )
    # An alignment to one patient is never applied to another, and its own patient cannot be scored with it.
    calibrations = [entry for entry in calibrations if not entry[1].is_personal]
    blends, scored, matched = {}, [], True
    for one in held_out:
        match = matching_calibration(calibrations, one.protocol, one.patient)
        alike = (entry for entry in calibrations if entry[1].protocol.cone_beam == one.protocol.cone_beam)
        entry = match or next(alike, None)
        if entry is None or one.patient not in entry[1].patients:
            scored.append(one)
            blends[one.protocol], matched = entry[1].blend if entry else None, matched and match is not None
    if not scored:
        raise InputError(
            "No held-out patient is left to score: "
            + (
                "the calibration was fitted on them. Calibrate on another patient."
                if held_out
                else "the site has none."
            )
        )
    if not matched:
        log.warning(
            "Some held-out series have no %s calibration for their protocol. They are scored with the newest for "
            "their kind of scan, or with none.",
            model.method.name,
        )
    restorer = Restorer(model.method, device)
    uncalibrated = _mean_over_patients(scored, lambda low, one: _restore(restorer, low, one, None))
    calibrated = _mean_over_patients(
        scored, lambda low, one: _restore(restorer, low, one, blends[one.protocol])
    )
    return CalibratedScores(_patients(scored), _input_scores(scored), uncalibrated, calibrated, matched)


def _restore(restorer: Restorer, degraded: Volume, one: HeldOut, blend: Blend | None) -> Iterable[Hu]:
    return restorer.restore(degraded.hu.__getitem__, degraded.adjoins, blend, one.scored)


def _patients(held_out: Sequence[HeldOut]) -> int:
    return len({one.patient for one in held_out})


def _input_scores(held_out: Sequence[HeldOut]) -> Scores:
    return _mean_over_patients(held_out, lambda low, one: low.hu[list(one.scored)])


def _mean_over_patients(
    held_out: Sequence[HeldOut], images: Callable[[Volume, HeldOut], Iterable[Hu]]
) -> Scores:
    by_patient = defaultdict(list)
    for one in held_out:
        degraded, reference_hu = one.load()
        for index, image_hu in zip(one.scored, images(degraded, one), strict=True):
            by_patient[one.patient].append(score_slice(image_hu, reference_hu[index]))
    return mean_scores(map(mean_scores, by_patient.values()))
