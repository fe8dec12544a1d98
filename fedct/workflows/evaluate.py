"""Scores one set of images against another, patient by patient."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from fedct.errors import InputError
from fedct.metrics.intervals import Estimate
from fedct.metrics.scores import DEFAULT_WINDOW_HU, Scores, check_window
from fedct.progress import Progress, silent
from fedct.workflows import scorers
from fedct.workflows.match_slices import match_slices
from fedct.workflows.panel import Panel, means_of
from fedct.workflows.rois import Roi, RoiScorer
from fedct.workflows.scans import Scan, in_body, region_name, scans_by_patient
from fedct.workflows.scorer import Measure, Scorer

__all__ = ["Evaluation", "PatientScores", "evaluate", "in_body"]


@dataclass(frozen=True)
class PatientScores:
    slices: int
    values: Mapping[str, float]  # by key; a score that is not defined for this patient is absent
    place: Path = field(repr=False, compare=False)  # of the reference; it may name the patient


@dataclass(frozen=True)
class Evaluation:
    scores: Scores  # the mean over each patient's slices, then over patients
    window_hu: tuple[float, float]
    patients: int
    slices: int
    estimates: Mapping[str, Estimate] = field(default_factory=dict)  # every score by key, over patients
    measures: Mapping[str, Measure] = field(default_factory=dict)  # what each key means
    per_patient: Sequence[PatientScores] = ()  # in the order of the references' paths
    notes: Sequence[str] = ()  # what was left out or cannot be trusted


def evaluate(
    images: Path,
    reference: Path,
    window_hu: tuple[float, float] = DEFAULT_WINDOW_HU,
    progress: Progress = silent,
    *,
    body: bool = False,
    scores: Collection[str] = (),
    rois: Sequence[Roi] = (),
    vgg: str | None = None,
    device: str = "auto",
) -> Evaluation:
    """Score files or folders, matched by patient and position.

    Each slice needs exactly one partner, except that a single file picks its own from a folder.
    With `body`, only pixels count that lie in the reference's body and in the image's field of view, or else in
    the mask that lies beside the reference.
    `scores` adds to PSNR, SSIM, RMSE and MAE. One that these images do not allow is refused if it is named, and
    left out with a note if only "all" asks for it.
    """
    check_window(window_hu)
    names = {name.lower() for name in ([scores] if isinstance(scores, str) else scores)}
    scorers.check_names(names)
    patients = scans_by_patient(match_slices(images, reference, progress), body)
    scans = [scan for own in patients for scan in own]
    panel = Panel(_offers(names, scans, window_hu, rois, vgg, device), names)
    values = panel.score(patients, progress)

    slices = sum(len(one["psnr"]) for one in values)
    if not slices:
        raise InputError(
            f"The body or mask of {reference} is empty on these slices. Leave --body out."
            if body
            else f"No pixel lies in the field of both {images} and {reference}. Check them with `fedct data check`."
        )
    if empty := sum(len(scan.pairs) for scan in scans) - slices:
        panel.notes.append(f"Slices left out, as no pixel of them counts: {empty}.")
    measures, estimates = panel.summarise(values)
    per_patient = [
        PatientScores(len(one["psnr"]), means_of(one, measures), own[0].reference.place)
        for own, one in zip(patients, values, strict=True)
    ]
    plain = Scores(*(estimates[key].mean for key in scorers.PLAIN))
    return Evaluation(
        plain, window_hu, estimates["psnr"].n, slices, estimates, measures, per_patient, panel.notes
    )


def _offers(
    names: set[str],
    scans: list[Scan],
    window_hu: tuple[float, float],
    rois: Sequence[Roi],
    vgg: str | None,
    device: str,
) -> dict[tuple[str, ...], Callable[[], Scorer]]:
    """How to make each scorer that is wanted, under the names that ask for it. The quick ones come first."""
    view = scorers.View(window_hu, region_name(scans))
    always: dict[tuple[str, ...], Callable[[], Scorer]] = {scorers.PLAIN: partial(scorers.Plain, view)}
    further: dict[tuple[str, ...], Callable[[], Scorer]] = {
        **{(name,): partial(scorers.Observer, name, view) for name in scorers.OBSERVER},
        **{(name,): partial(scorers.SynthRad, year, scans) for name, year in scorers.SYNTHRAD.items()},
        scorers.VGG: partial(scorers.Vgg, names, view, vgg, device),
    }
    if rois:
        always["roi",] = partial(RoiScorer, rois, scans)
    return always | {own: make for own, make in further.items() if names & {*own, "all"}}
