"""Apply a model to CT series."""

import logging
from dataclasses import dataclass
from pathlib import Path

from fedct.errors import InputError
from fedct.progress import Progress, silent
from fedct.workflows.denoiser import Denoiser
from fedct.workflows.derived_series import Images, check_output, series_in, write_outputs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DenoisedSeries:
    source: Path  # the first slice
    output: Path
    slices: int
    method: str
    model_id: str
    calibration: Path | None


@dataclass(frozen=True)
class Denoised:
    method: str  # these three are the first series'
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
    denoiser = Denoiser(
        site=site,
        method=method,
        model=model,
        calibration=calibration,
        calibrated=calibrated,
        steps=steps,
        precision=precision,
        device=device,
        progress=progress,
    )
    found = series_in(images, progress)
    series = [one for one in found.series if not one.denoised]
    if not series:
        raise InputError(f"fedct has already denoised {found.series[0].place}. Name the original scan.")
    done = [(one.place, "fedct has already denoised it") for one in found.series if one.denoised]
    for entry in done:
        log.warning("Skipped %s: %s.", *entry)
    for one in series:
        denoiser.load(one)  # a missing model is an error now, not after hours

    written = write_outputs(series, Path(output), denoiser.derive)
    results = [
        DenoisedSeries(one.paths[0], place, len(one), **vars(denoiser.applied[one]))
        for one, place in written.places.items()
    ]
    skipped = [*found.skipped, *done, *written.skipped]
    return Denoised(results[0].method, results[0].model_id, denoiser.precision, results, skipped)
