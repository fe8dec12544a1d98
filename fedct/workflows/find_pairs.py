"""Tell one patient's real pairs from their routine scans."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedct.core.protocol import LOWEST_DOSE, Degradation
from fedct.dicom.manifest import Manifest, said_of
from fedct.dicom.pair_series import matching_slices
from fedct.dicom.series import Series, UnusableImage
from fedct.errors import InputError
from fedct.storage.cache import Cache

_HIGHEST_DOSE = 0.85  # closer than this, two series are repeats of one dose
_MOST_RIVALS = 8


@dataclass(frozen=True)
class Source:
    """A normal-dose series, with its low-dose or cone-beam twin if it has one."""

    normal: Series
    indices: tuple[int, ...]  # the slices of `normal` to use
    low: Series | None = None
    low_indices: tuple[int, ...] = ()  # one for each of `indices`
    dose_fraction: float | None = None  # of the twin, judged by the noise

    @classmethod
    def alone(cls, series: Series) -> Source:
        return cls(series, tuple(range(len(series))))

    @classmethod
    def paired(cls, low: Series, normal: Series, dose_fraction: float | None = None) -> Source:
        low_indices, indices = zip(*matching_slices(low, normal), strict=True)
        return cls(normal, indices, low, low_indices, dose_fraction)

    @property
    def series(self) -> tuple[Series, ...]:
        return (self.normal, self.low) if self.low else (self.normal,)


def declared_pairs(series: Sequence[Series], manifest: Manifest) -> dict[Series, Series]:
    """The reference of each series that the manifest pairs."""

    def within(path: str) -> list[Series]:
        found = [one for one in series if said_of(one.headers[0].file, {path: True})]
        if len(found) > 1:
            raise InputError(
                f"{manifest.path} pairs {path}, which holds {len(found)} series. Name a folder with one."
            )
        return found

    pairs = {}
    for degraded, reference in manifest.pairs:
        # A side that is unreadable or lies outside the data folder is no fault of the manifest.
        for low, normal in zip(within(degraded), within(reference), strict=False):
            if low is normal or normal.protocol.cone_beam or not matching_slices(low, normal):
                raise InputError(
                    f"{manifest.path} pairs {degraded} with {reference}, but the second must be another series, "
                    "a CT, with slices on the same grid at the same positions. fedct resamples nothing."
                )
            pairs[low] = normal
    return pairs


def find_sources(
    series: Sequence[Series], degradation: Degradation, declared: dict[Series, Series], cache: Cache
) -> list[Source]:
    """What one patient's series offer. A cone-beam scan is never a reference, and needs a registered CT."""
    sources = _dose_sources([one for one in series if not one.protocol.cone_beam], declared, cache)
    if degradation == "low_dose":
        return sources
    cts, pairs = list(dict.fromkeys(one.normal for one in sources)), []
    for cbct in (one for one in series if one.protocol.cone_beam):
        if ct := declared.get(cbct) or next(
            (ct for ct in _near(cbct, cts) if _is_registered(cbct, ct, cache)), None
        ):
            pairs.append(Source.paired(cbct, ct))
    paired = {pair.normal for pair in pairs}
    return pairs + [Source.alone(ct) for ct in cts if ct not in paired]


def _dose_sources(series: Sequence[Series], declared: dict[Series, Series], cache: Cache) -> list[Source]:
    """Each noisier twin with its cleanest partner, and the others on their own."""
    pairs = []
    for low in series:
        partners = (
            [declared[low]] if low in declared else [one for one in _near(low, series) if _may_pair(low, one)]
        )
        if low not in declared and low in declared.values():
            continue
        doses = {one: dose for one in partners if (dose := _dose(low, one, low in declared, cache))}
        if doses:
            normal = min(doses, key=doses.__getitem__)
            pairs.append(Source.paired(low, normal, doses[normal]))
    taken = {one for pair in pairs for one in pair.series}
    return pairs + [Source.alone(one) for one in series if one not in taken]


def _near(one: Series, series: Sequence[Series]) -> Sequence[Series]:
    """Volumes that are joined in doubt can be a whole site, so of many only those of the same case are tried."""
    if not one.is_volume or len(series) <= _MOST_RIVALS:
        return series
    return [other for other in series if other.headers[0].shared.identity == one.headers[0].shared.identity]


def _may_pair(low: Series, normal: Series) -> bool:
    # A sharper kernel or a thinner slice of the same scan is noisier too, but is not a lower dose.
    low_protocol, normal_protocol = (
        replace(one.protocol, exposure_mas=None, kvp=None) for one in (low, normal)
    )
    return low is not normal and low_protocol == normal_protocol


def _dose(low: Series, normal: Series, vouched: bool, cache: Cache) -> float | None:
    def work_out() -> float | None:
        from fedct.workflows.judge_pairs import noise_dose  # a known answer needs no torch

        return noise_dose(low, normal, matches, vouched)

    try:
        matches = matching_slices(low, normal)
        dose = (
            cache.answer(("dose", low.fingerprint, normal.fingerprint, vouched), work_out)
            if matches
            else None
        )
    except UnusableImage:
        return None
    if dose is None or (dose > _HIGHEST_DOSE and not vouched):
        return None
    return min(max(dose, LOWEST_DOSE), _HIGHEST_DOSE)


def _is_registered(cbct: Series, ct: Series, cache: Cache) -> bool:
    def work_out() -> bool:
        from fedct.workflows.judge_pairs import is_registered  # a known answer needs no torch

        return is_registered(cbct, ct, matches)

    try:
        matches = matching_slices(cbct, ct)
        return bool(matches) and cache.answer(("outline", cbct.fingerprint, ct.fingerprint), work_out)
    except UnusableImage:
        return False
