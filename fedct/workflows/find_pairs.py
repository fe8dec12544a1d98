"""Tell a site's real low-dose and normal-dose pairs from its routine scans."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fedct.core.pairing import same_anatomy, slice_noise_hu
from fedct.core.physics.low_dose import LOWEST_DOSE
from fedct.core.volume import spread_runs
from fedct.dicom.pair_series import matching_slices
from fedct.dicom.read_series import Series
from fedct.errors import InputError

_HIGHEST_DOSE = 0.85  # closer than this, two series are repeats of one dose


@dataclass(frozen=True)
class Source:
    """A normal-dose series, with its low-dose twin if it has one."""

    normal: Series
    indices: tuple[int, ...]  # the slices of `normal` to use
    low: Series | None = None
    low_indices: tuple[int, ...] = ()  # one for each of `indices`
    dose_fraction: float | None = None  # of the twin, judged by the noise


def find_sources(series: Sequence[Series]) -> list[Source]:
    """For one patient's series: each noisier twin with its cleanest partner, and the others on their own."""
    pairs = []
    for low in series:
        found = [pair for normal in series if normal is not low and (pair := _as_pair(low, normal))]
        if found:
            pairs.append(min(found, key=lambda pair: pair.dose_fraction or 1))
    taken = {one.uid for pair in pairs for one in (pair.normal, pair.low) if one}
    return pairs + [Source(one, tuple(range(len(one)))) for one in series if one.uid not in taken]


def _as_pair(low: Series, normal: Series) -> Source | None:
    # A sharper kernel or a thinner slice of the same scan is noisier too, but is not a lower dose.
    unbound = {"exposure_mas": None, "kvp": None}
    if replace(low.protocol, **unbound) != replace(normal.protocol, **unbound):  # type: ignore[arg-type]
        return None
    matches, doses = matching_slices(low, normal), []
    for index in spread_runs(len(matches), runs=3, length=1):
        try:
            low_hu, normal_hu = map(
                torch.from_numpy, (low.read(matches[index][0]), normal.read(matches[index][1]))
            )
        except InputError:
            continue  # reported when the series is loaded
        if not same_anatomy(low_hu, normal_hu, normal.spacing_mm[0]):
            return None
        low_noise_hu, normal_noise_hu = slice_noise_hu(low_hu, normal_hu), slice_noise_hu(normal_hu)
        if low_noise_hu is None or normal_noise_hu is None:
            # With no flat tissue, the steps between pixels still tell which is the noisier.
            low_noise_hu, normal_noise_hu = (float(hu.diff().abs().nanmedian()) for hu in (low_hu, normal_hu))
        doses.append((normal_noise_hu / low_noise_hu) ** 2 if low_noise_hu else 1.0)
    if not doses or (dose_fraction := sum(doses) / len(doses)) > _HIGHEST_DOSE:
        return None
    low_indices, indices = zip(*matches, strict=True)
    return Source(normal, indices, low, low_indices, max(dose_fraction, LOWEST_DOSE))
