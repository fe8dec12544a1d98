"""What fedct makes of a data folder, before anything trains on it."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from fedct.dicom.read_series import Found, describe_gaps, survey
from fedct.dicom.series import Series
from fedct.errors import InputError
from fedct.progress import Progress, silent
from fedct.storage.cache import Cache
from fedct.storage.home import find_site
from fedct.workflows.find_pairs import Source
from fedct.workflows.site_index import indexed, sort_series
from fedct.workflows.split import HELD_OUT_SHARE

_TOO_LATE = "the manifest holds its patient out, who has trained before"


@dataclass(frozen=True)
class CheckedSeries:
    path: Path  # its file, or the folder of its first slice
    slices: int  # of an unreadable series: its files
    usable: bool  # for training
    reason: str | None  # why not
    kind: str | None = None  # such as "axial CT"; this and the rest are known only if it can be read
    description: str | None = None
    protocol: str | None = None
    shape: tuple[int, int] | None = None
    spacing_mm: tuple[float, float] | None = None
    patient: str | None = None  # an opaque key
    split: str | None = None  # "training" or "held_out"
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class CheckedPair:
    degraded: Path
    reference: Path
    slices: int
    dose_fraction: float | None  # judged by the noise; None for a cone-beam scan


@dataclass(frozen=True)
class DataCheck:
    series: list[CheckedSeries]
    pairs: list[CheckedPair]
    split: dict[str, tuple[str, ...]]  # the patients in "training" and in "held_out"
    skipped: list[tuple[Path, str]]  # what is no image, and copies, with the reason
    manifest: Path | None


def check_data(
    folder: Path | str,
    *,
    site: str | None = None,
    held_out_share: float = HELD_OUT_SHARE,
    quick: bool = False,
    progress: Progress = silent,
) -> DataCheck:
    """Nothing in the folder or the site changes. With `site`, the split goes on from the one that it remembers.

    Compressed pixels are decoded once, to find damage, unless `quick`.
    """
    folder, split_file = Path(folder), find_site(site).split if site else None
    if not 0 <= held_out_share <= 0.9:
        raise InputError(f"The held-out share is {held_out_share}, but must be between 0 and 0.9.")
    cache = Cache(folder)
    found = indexed(
        folder,
        cache,
        lambda index: survey(folder, progress, index=index, decode="nothing" if quick else "all"),
    )
    by_dose, by_beam = (sort_series(found, kind, cache, progress) for kind in ("low_dose", "cone_beam"))
    split = by_dose.split(held_out_share, split_file, remember=False)
    sides = dict.fromkeys(split.training, "training") | dict.fromkeys(split.held_out, "held_out")
    sources = [one for index in (by_dose, by_beam) for own in index.sources.values() for one in own]
    # A manifest's pairs can give a series another patient, so the sorted ones stand in for those found.
    used = {one.uid: one for source in sources for one in source.series}
    readable = [
        *(
            _described(one, None if one.patient in sides else _TOO_LATE, sides.get(one.patient))
            for one in used.values()
        ),
        *(_described(one, reason, None) for one, reason in by_beam.set_aside.items()),
    ]
    return DataCheck(
        sorted([*readable, *_unreadable(found)], key=lambda one: one.path),
        [_pair(one, one.low) for one in sources if one.low],
        {"training": split.training, "held_out": split.held_out},
        [entry for entry in found.skipped if entry[0] not in found.skipped_series],
        found.manifest.path,
    )


def _described(series: Series, reason: str | None, split: str | None) -> CheckedSeries:
    first, last = series.headers[0], series.headers[-1]
    shift_mm = [after - before for before, after in zip(first.corner_mm, last.corner_mm, strict=True)]
    span_mm = series.positions_mm[-1] - series.positions_mm[0]
    notes = (
        describe_gaps(series),
        "tilted gantry" * (sum(mm**2 for mm in shift_mm) > (1.0001 * span_mm) ** 2 + 0.01),
        "lossy compression" * any(header.shared.storage.lossy for header in series.headers),
    )
    container = " volume" if series.is_volume else "" if first.frame is None else ", multi-frame"
    return CheckedSeries(
        *(series.place, len(series), reason is None, reason),
        f"{series.grid.plane} {'CBCT' if series.protocol.cone_beam else 'CT'}{container}",
        *(first.shared.description, str(series.protocol), series.shape, series.spacing_mm),
        *(series.patient, split, tuple(filter(None, notes))),
    )


def _unreadable(found: Found) -> list[CheckedSeries]:
    groups = defaultdict(list)
    for path, reason in found.skipped:
        if path in found.skipped_series:
            groups[found.skipped_series[path], path.parent, reason].append(path)
    return [
        CheckedSeries(paths[0].parent if paths[1:] else paths[0], len(paths), False, reason)
        for (_, _, reason), paths in groups.items()
    ]


def _pair(source: Source, low: Series) -> CheckedPair:
    return CheckedPair(low.place, source.normal.place, len(source.indices), source.dose_fraction)
