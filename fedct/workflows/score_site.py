"""Score a model on a site's held-out patients, beside the untouched input."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from fedct.core.inference import Blend, Restorer
from fedct.core.methods.method import Method
from fedct.core.protocol import Protocol
from fedct.core.volume import Hu
from fedct.errors import InputError
from fedct.metrics.intervals import Estimate, estimate
from fedct.metrics.scores import DEFAULT_WINDOW_HU, Scores, mean_scores, score_slice
from fedct.storage.calibration_file import matching_calibration
from fedct.storage.home import SiteFolder
from fedct.storage.model_file import Model
from fedct.workflows.holdings import calibrations_of, personalised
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


@dataclass(frozen=True)
class CalibratedSeries:
    """The held-out series that a model's calibrations may be scored on, each with its blend."""

    held_out: list[HeldOut]
    blends: dict[Protocol, Blend | None]
    protocol_matched: bool


def score_model(method: Method, held_out: Sequence[HeldOut], device: torch.device) -> SiteScores | None:
    """None if no patient is held out."""
    if not held_out:
        return None
    before, after = patient_scores(held_out), patient_scores(held_out, Restorer(method, device))
    return SiteScores(len(before), mean_scores(before.values()), mean_scores(after.values()))


def score_calibrated(
    site: SiteFolder, model: Model, held_out: Sequence[HeldOut], device: torch.device
) -> CalibratedScores:
    """`model` is the study's. Where the site has personalised it, the calibrations are of that."""
    in_use = personalised(site, model) or model
    if not calibrations_of(in_use, site):
        raise InputError(
            f"Site {site.name} has not calibrated its newest model. Run 'fedct calibrate' first."
        )
    series = calibrated_series(site, in_use, held_out)
    if not series.held_out:
        raise InputError(
            "No held-out patient is left to score: "
            + (
                "the calibration was fitted on them. Calibrate on another patient."
                if held_out
                else "the site has none."
            )
        )
    plain = score_model(model.method, series.held_out, device)
    assert plain
    calibrated = patient_scores(series.held_out, Restorer(in_use.method, device), series.blends)
    return CalibratedScores(
        plain.patients, plain.input, plain.restored, mean_scores(calibrated.values()), series.protocol_matched
    )


def calibrated_series(
    site: SiteFolder, model: Model, held_out: Sequence[HeldOut], *, any_protocol: bool = True
) -> CalibratedSeries:
    """Each takes its protocol's calibration, or with `any_protocol` the newest; never one fitted on its patient."""
    # An alignment to one patient is never applied to another, and its own patient cannot be scored with it.
    calibrations = [entry for entry in calibrations_of(model, site) if not entry[1].is_personal]
    blends, scored, matched = {}, [], True
    for one in held_out:
        match = matching_calibration(calibrations, one.protocol, one.patient)
        alike = (entry for entry in calibrations if entry[1].protocol.cone_beam == one.protocol.cone_beam)
        entry = match or (next(alike, None) if any_protocol else None)
        if entry is None or one.patient not in entry[1].patients:
            scored.append(one)
            blends[one.protocol], matched = entry[1].blend if entry else None, matched and match is not None
    if any_protocol and not matched:
        log.warning(
            "Some held-out series have no %s calibration for their protocol. They are scored with the newest for "
            "their kind of scan, or with none.",
            model.method.name,
        )
    return CalibratedSeries(scored, blends, matched)


def patient_scores(
    held_out: Iterable[HeldOut],
    restorer: Restorer | None = None,
    blends: Mapping[Protocol, Blend | None] = {},
) -> dict[str, Scores]:
    """Each patient's mean over their slices: of the restored ones or, without a restorer, of the input."""
    by_patient = defaultdict(list)
    for one in held_out:
        degraded, reference_hu = one.load()
        images_hu: Iterable[Hu] = degraded.hu[list(one.scored)]
        if restorer:
            images_hu = restorer.restore(
                degraded.hu.__getitem__, degraded.adjoins, blends.get(one.protocol), one.scored
            )
        for index, image_hu in zip(one.scored, images_hu, strict=True):
            by_patient[one.patient].append(score_slice(image_hu, reference_hu[index]))
    return {patient: mean_scores(scores) for patient, scores in by_patient.items()}


def gain_db(scores: Mapping[str, Scores], over: Mapping[str, Scores]) -> Estimate:
    """Paired by patient, which takes out how much patients differ from one another."""
    return estimate(scores[patient].psnr - over[patient].psnr for patient in scores)
