"""Tell a site's real pairs from its routine scans."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fedct.core.methods.method import Degradation
from fedct.core.pairing import same_anatomy, slice_noise_hu
from fedct.core.physics.low_dose import LOWEST_DOSE
from fedct.core.registration import same_outline
from fedct.core.volume import spread_runs
from fedct.dicom.pair_series import matching_slices
from fedct.dicom.read_series import Series
from fedct.errors import InputError

log = logging.getLogger(__name__)

_HIGHEST_DOSE = 0.85  # closer than this, two series are repeats of one dose


@dataclass(frozen=True)
class Source:
    """A normal-dose series, with its low-dose or cone-beam twin if it has one."""

    normal: Series
    indices: tuple[int, ...]  # the slices of `normal` to use
    low: Series | None = None
    low_indices: tuple[int, ...] = ()  # one for each of `indices`
    dose_fraction: float | None = None  # of the twin, judged by the noise


def find_sources(series: Sequence[Series], degradation: Degradation = "low_dose") -> list[Source]:
    """What one patient's series offer. A cone-beam scan is never a reference, and needs a registered CT."""
    sources = _dose_sources([one for one in series if not one.protocol.cone_beam])
    if degradation == "low_dose":
        return sources
    cts = list({one.normal.uid: one.normal for one in sources}.values())
    pairs = []
    for cbct in (one for one in series if one.protocol.cone_beam):
        if pair := next(filter(None, (_as_registered(cbct, ct) for ct in cts)), None):
            pairs.append(pair)
        else:
            log.warning(
                "Left out %s: it is a cone-beam scan, and no CT on its grid shows the same anatomy.",
                cbct.paths[0].parent,
            )
    paired = {pair.normal.uid for pair in pairs}
    return pairs + [Source(ct, tuple(range(len(ct)))) for ct in cts if ct.uid not in paired]


def _as_registered(cbct: Series, ct: Series) -> Source | None:
    if not (matches := matching_slices(cbct, ct)):
        return None
    index, ct_index = matches[len(matches) // 2]
    try:
        hu, ct_hu = torch.from_numpy(cbct.read(index)), torch.from_numpy(ct.read(ct_index))
    except InputError:
        return None
    low_indices, indices = zip(*matches, strict=True)
    return Source(ct, indices, cbct, low_indices) if same_outline(hu, ct_hu) else None


def _dose_sources(series: Sequence[Series]) -> list[Source]:
    """Each noisier twin with its cleanest partner, and the others on their own."""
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
