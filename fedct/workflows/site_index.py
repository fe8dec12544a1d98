"""Which of a site's series can train, whose they are, and which are pairs."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from fedct.core.protocol import Degradation
from fedct.dicom.index import Index
from fedct.dicom.read_series import Found
from fedct.dicom.series import Series
from fedct.progress import Progress, tracked
from fedct.storage.cache import Cache
from fedct.workflows.find_pairs import Source, declared_pairs, find_sources
from fedct.workflows.split import Split, split_patients


@dataclass(frozen=True)
class SiteIndex:
    sources: dict[str, list[Source]]  # by patient
    set_aside: dict[Series, str]  # readable, but not for training, with the reason
    held_out: frozenset[str]  # the patients whom the manifest holds out

    def split(self, held_out_share: float, split_file: Path | None, **options: bool) -> Split:
        marks = {
            patient: {one.mark for source in own for one in source.series}
            for patient, own in self.sources.items()
        }
        return split_patients(marks, held_out_share, split_file, self.held_out, **options)


def indexed(folder: Path, cache: Cache, look: Callable[[Index], Found]) -> Found:
    """Look at a folder through its stored index, and drop from the cache whatever is no longer in it."""
    index = Index(folder if folder.is_dir() else folder.parent, cache.read("index"))
    try:
        found = look(index)
    finally:  # a long first look that is interrupted need not start again
        if index.changed:
            cache.write("index", index.dumps())
    cache.keep_only(lambda: {one.fingerprint for one in found.series})
    return found


def sort_series(found: Found, degradation: Degradation, cache: Cache, progress: Progress) -> SiteIndex:
    series = _joined(found.series, declared_pairs(found.series, found.manifest))
    declared, by_patient = declared_pairs(series, found.manifest), defaultdict(list)
    for one in series:
        by_patient[one.patient].append(one)
    sources, set_aside = {}, {}
    for patient, own in tracked(by_patient.items(), "Looking for pairs", len(by_patient), progress):
        reasons = {
            one: _why_not(one, own) for one in own if one not in declared and one not in declared.values()
        }
        if usable := find_sources([one for one in own if not reasons.get(one)], degradation, declared, cache):
            sources[patient] = usable
        used = {one for source in usable for one in source.series}
        for one in own:
            if reason := reasons.get(one):
                set_aside[one] = reason
            elif degradation == "cone_beam" and one.protocol.cone_beam and one not in used:
                set_aside[one] = "a cone-beam scan, and no CT on its grid shows the same anatomy"
    cache.save_answers()
    chosen = {one.uid for one in found.series if one.patient in found.held_out}
    return SiteIndex(sources, set_aside, frozenset(one.patient for one in series if one.uid in chosen))


def _joined(series: list[Series], pairs: dict[Series, Series]) -> list[Series]:
    """A declared pair is one person, whatever its headers say."""
    for low, normal in pairs.items():
        both = {one.patient for one in series if one.headers in (low.headers, normal.headers)}
        series = [
            replace(one, patient=min(both)) if len(both) > 1 and one.patient in both else one
            for one in series
        ]
    return series


def _why_not(series: Series, of_patient: list[Series]) -> str | None:
    if series.denoised:
        return "fedct has denoised it"
    if series.grid.plane != "axial" and any(
        one.grid.plane == "axial" and not one.denoised for one in of_patient
    ):
        return f"a {series.grid.plane} reformat, whose noise is unlike that of the patient's axial series"
    return None
