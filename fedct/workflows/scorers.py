"""The scores that `evaluate` offers. Each imports its libraries only when it is chosen."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass

import numpy as np

from fedct.core.volume import Hu
from fedct.dicom.read_volume import Slicing
from fedct.dicom.volume_file import describe_volume
from fedct.errors import InputError
from fedct.metrics.frechet import Moments, frechet_distance
from fedct.metrics.grey import GreyPair
from fedct.metrics.scores import Unscorable, score_slice
from fedct.metrics.synthrad import RANGES_HU, Inside, synthrad_scores
from fedct.workflows.scans import Pair, Scan
from fedct.workflows.scorer import Measure, Row, Scorer, span

PLAIN = ("psnr", "ssim", "rmse", "mae")
OBSERVER = ("fsim", "vif", "nqm")
VGG = ("vgg16_distance", "vgg16_frechet")
SYNTHRAD = {f"synthrad{year}": year for year in RANGES_HU}
FURTHER = (*OBSERVER, *SYNTHRAD, *VGG)
LEAST_FRECHET_SLICES = 10


def check_names(names: Collection[str]) -> None:
    if unknown := sorted(set(names) - {*PLAIN, *FURTHER, "all"}):
        raise InputError(
            f"There is no score {unknown[0]!r}. Choose from {', '.join(FURTHER)} and all. "
            "In place of LPIPS and FID, take vgg16_distance and vgg16_frechet; for CNR, give ROIs."
        )


@dataclass(frozen=True)
class View:
    """What the scores of single slices see."""

    window_hu: tuple[float, float]
    region: str

    def __str__(self) -> str:
        return f"Window {span(self.window_hu)}, {self.region}"

    def measure(self, key: str, label: str, decimals: int, remark: str = "") -> Measure:
        convention = f"{self}; mean over slices, then over patients.{remark}"
        return Measure(key, label, decimals, self.window_hu, convention)


class Plain(Scorer):
    def __init__(self, view: View) -> None:
        self._window_hu = view.window_hu
        labels = ("PSNR (dB)", "SSIM", "RMSE (HU)", "MAE (HU)")
        self.measures = list(map(view.measure, PLAIN, labels, (2, 4, 2, 2), strict=True))

    def rows(self, scan: Scan, pairs: Iterable[Pair]) -> Iterator[Row]:
        return (asdict(score_slice(*slices, self._window_hu)) for slices in scan.scored_slices(pairs))


class Observer(Scorer):
    def __init__(self, name: str, view: View) -> None:
        from fedct.metrics import fsim, nqm, vif

        self._score, label, decimals = {
            "fsim": (fsim.fsim, "FSIM", 4),
            "vif": (vif.vif, "VIF", 4),
            "nqm": (nqm.nqm, "NQM (dB)", 2),
        }[name]
        self._name, self._window_hu = name, view.window_hu
        self.measures = [view.measure(name, label, decimals)]

    def rows(self, scan: Scan, pairs: Iterable[Pair]) -> Iterator[Row]:
        for slices in scan.scored_slices(pairs):
            yield {self._name: self._score(GreyPair.of(*slices, self._window_hu))}


class SynthRad(Scorer):
    def __init__(self, year: int, scans: list[Scan]) -> None:
        masked = all(scan.mask.path for scan in scans)
        if not (masked or scans[0].body):
            raise Unscorable(
                f"SynthRAD {year} scores inside a mask, and a reference has none. Put mask.nii.gz or mask.mha "
                "beside each reference volume, or give --body to use its outline instead."
            )
        if not all(len(one.pairs) == len(one.reference) and all(one.reference.adjoins[1:]) for one in scans):
            raise Unscorable(
                f"SynthRAD {year} scores whole volumes, and a scan lacks slices or has gaps. "
                "Give every slice of each scan."
            )
        self._year, range_hu = year, RANGES_HU[year]
        convention = (
            f"SynthRAD {year}, window {span(range_hu)} except for MAE, which is not clipped; in 3D, inside "
            f"{'the mask' if masked else 'the body, not the mask of the challenge'}; "
            "mean over scans, then over patients."
        )
        key, label = ("ssim", "SSIM") if year == 2023 else ("ms_ssim", "MS-SSIM")
        self.measures = [
            Measure(f"synthrad{year}_mae", "MAE (HU)", 2, None, convention),
            Measure(f"synthrad{year}_psnr", "PSNR (dB)", 2, range_hu, convention),
            Measure(f"synthrad{year}_{key}", label, 4, range_hu, convention),
        ]

    def rows(self, scan: Scan, pairs: Iterable[Pair]) -> Iterator[Row]:
        shape = (len(scan.pairs), *scan.reference.shape)
        values = synthrad_scores(self._as_stored(scan, pairs), shape, self._year)
        yield {measure.key: value for measure, value in zip(self.measures, values, strict=True)}

    @staticmethod
    def _as_stored(scan: Scan, pairs: Iterable[Pair]) -> Iterator[tuple[Hu, Hu, Inside]]:
        """The reader turns a volume upright, but the organisers halve it from the file's first voxel."""
        axes: tuple[int, ...] = ()
        if scan.reference.is_volume:
            volume = describe_volume(scan.reference.headers[0].file)
            axes = tuple(axis - 1 for axis in Slicing.of(volume.shape, volume.affine).flipped)
        for image, partner in pairs:
            image_hu, reference_hu = image.read(), partner.read()
            inside = scan.inside(image_hu, reference_hu, partner.number)
            yield np.flip(image_hu, axes), np.flip(reference_hu, axes), np.flip(inside, axes)


class Vgg(Scorer):
    """Both scores come from one pass through the network."""

    def __init__(self, names: Collection[str], view: View, source: str | None, device: str) -> None:
        from fedct.core.hardware import choose_device
        from fedct.core.perceptual import ALL_TENSOR_NAMES
        from fedct.metrics.vgg import Vgg16
        from fedct.storage.vgg_weights import DEFAULT_VGG, downloaded_vgg, load_vgg

        chosen = choose_device(device)
        # `all` does not ask for a download.
        if not (source := source or downloaded_vgg() or (DEFAULT_VGG if set(VGG) & set(names) else None)):
            raise Unscorable(
                f"VGG16 is not on this machine. Name one of its scores to download {DEFAULT_VGG} (553 MB), "
                "or give its folder with --vgg."
            )
        self._network = Vgg16(load_vgg(source, ALL_TENSOR_NAMES), chosen)
        self._view, self._moments = view, (Moments(), Moments())
        self._weights = f"VGG16 with weights {self._network.fingerprint}"
        distance, self._frechet = (name in names or "all" in names for name in VGG)
        self._frechet_named = VGG[1] in names
        remark = f"\n{self._weights}, all channels alike: not comparable with published LPIPS."
        self.measures = [view.measure(VGG[0], "VGG16 distance", 4, remark)] * distance

    def rows(self, scan: Scan, pairs: Iterable[Pair]) -> Iterator[Row]:
        for slices in scan.scored_slices(pairs):
            if seen := self._network.compare(GreyPair.of(*slices, self._view.window_hu)):
                self._moments[0].add(seen.image_features)
                self._moments[1].add(seen.reference_features)
            yield {VGG[0]: seen.distance if seen else None}

    def pooled(self) -> list[tuple[Measure, float]]:
        if not self._frechet:
            return []
        if (slices := self._moments[0].count) < LEAST_FRECHET_SLICES:
            reason = (
                f"A Fréchet distance needs at least {LEAST_FRECHET_SLICES} slices that show something, and the "
                f"set has {slices}. Score more slices."
            )
            if self._frechet_named:
                raise Unscorable(reason)
            self.notes = [f"No {VGG[1]}: {reason}"]
            return []
        if slices <= (features := len(self._moments[0].mean)):
            self.notes = [
                f"{VGG[1]} is biased upwards: {slices} slices are too few for the covariance of {features} "
                "features. Use it only to rank images of these same slices."
            ]
        convention = (
            f"{self._view}; {slices} slices pooled, so there is no value for a patient and no interval.\n"
            f"{self._weights}, relu5_3: not comparable with published FID."
        )
        measure = Measure(VGG[1], "VGG16 Fréchet distance", 3, self._view.window_hu, convention)
        return [(measure, frechet_distance(*self._moments))]
