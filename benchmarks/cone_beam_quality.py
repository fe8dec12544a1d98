"""DiffuCE's errors and what it does to lesions: python benchmarks/cone_beam_quality.py MODEL SITES REAL_PAIR

REAL_PAIR holds the folders `cbct` and `ct`, on one grid.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from cone_beam_data import Scan, aligned, held_out_scans, restored
from scipy.ndimage import gaussian_filter, minimum_filter, uniform_filter

from fedct.core.hu_correction import corrected, fit_to_pair
from fedct.core.imaging import field_of_view
from fedct.dicom.read_series import find_series
from fedct.storage.model_file import load_model
from fedct.workflows.evaluate import in_body

parser = argparse.ArgumentParser()
for name in ("model", "sites", "real_pair"):
    parser.add_argument(name, type=Path)
parser.add_argument("--scanners", type=int, default=4)
arguments = parser.parse_args()
method = load_model(arguments.model).method


def best_line(scan):
    """The slope and offset that suit the scored slices best."""
    body = ~np.isnan(np.stack(list(map(in_body, scan.ct_hu, scan.cbct_hu, strict=True))))
    return np.polyval(np.polyfit(scan.cbct_hu[body], scan.ct_hu[body], 1), scan.cbct_hu)


def field_corrected(scan, fitted):
    """fedct's own HU correction, without the model."""
    hu, ct_hu, all_hu = (
        torch.from_numpy(x)[:, None].nan_to_num(-1000) for x in (fitted.cbct_hu, fitted.ct_hu, scan.cbct_hu)
    )
    correction = fit_to_pair(hu, ct_hu, field_of_view(hu), field_of_view(hu), scan.pixel_mm)
    return corrected(all_hu, field_of_view(all_hu), correction.stored())[:, 0].numpy()


def best_blur(scan, images_hu):
    images_hu = np.nan_to_num(images_hu, nan=-1000)
    options = (scan.scores(gaussian_filter(images_hu, (0, px, px))) for px in (0, 0.5, 0.65, 0.8, 1, 1.3))
    return min(options, key=lambda scores: scores[0])


def lesion_shares(slices_hu, ct_hu, pixel_mm, diameter_mm, blend=None):
    """Insert +30 and -30 HU discs into soft tissue. For each, the share of its contrast that is left."""
    rng, size_px = np.random.default_rng(0), 2 * round(diameter_mm / pixel_mm) + 1
    before_hu, shares = restored(method, slices_hu, blend), []
    for hu, ct, before in zip(slices_hu, ct_hu, before_hu, strict=True):
        tissue = (abs(uniform_filter(np.nan_to_num(ct, nan=-1000), 5) - 70) < 90) & (hu > -700)
        places = np.argwhere(minimum_filter(tissue, size_px))
        for contrast_hu in (30, -30) if len(places) else ():
            distance_mm = pixel_mm * np.hypot(*(np.indices(hu.shape).T - rng.choice(places)).T)
            disc, ring = (
                distance_mm <= diameter_mm / 2,
                abs(distance_mm - 0.85 * diameter_mm) < 0.15 * diameter_mm,
            )
            change_hu = (
                restored(method, (hu + contrast_hu * disc)[None].astype(np.float32), blend)[0] - before
            )
            shares.append((change_hu[disc].mean() - np.nanmean(change_hu[ring])) / contrast_hu)
    return f"{np.mean(shares):.0%} ({min(shares):.0%} to {max(shares):.0%} over {len(shares)})"


def show(rows):
    for name, scores in rows.items():
        (mae_hu, psnr), ratios = np.mean(scores, 0), np.array(scores)[:, 0] / np.array(rows["input"])[:, 0]
        share = mae_hu / np.mean(rows["input"], 0)[0]
        print(
            f"  {name}: MAE {mae_hu:.1f} HU, {share:.2f} of the input's (worst {ratios.max():.2f}); {psnr:.2f} dB"
        )


scans, rows = held_out_scans(arguments.sites, arguments.scanners, 3), defaultdict(list)
for whole in scans:
    scan = whole[[0, 2]]
    rows["input"].append(scan.scores(scan.cbct_hu))
    rows["best slope and offset, best blur"].append(best_blur(scan, best_line(scan)))
    rows["DiffuCE"].append(scan.scores(restored(method, scan.cbct_hu)))
    rows["HU correction from one slice, best blur"].append(best_blur(scan, field_corrected(scan, whole[[1]])))
    rows["DiffuCE aligned on that slice"].append(
        scan.scores(restored(method, scan.cbct_hu, aligned(method, whole, 1)))
    )
print(f"Pseudo-CBCT, {len(scans)} scans")
show(rows)

print("Clean CT")
for scan in scans[:: arguments.scanners]:
    change_hu = (restored(method, scan.ct_hu) - scan.ct_hu)[(scan.ct_hu > -150) & (scan.ct_hu < 150)]
    lesions = lesion_shares(scan.ct_hu, scan.ct_hu, scan.pixel_mm, 8)
    print(f"  soft tissue moves by {change_hu.mean():+.1f} HU; 8 mm lesions keep {lesions}")

cbct, ct = (find_series(arguments.real_pair / name).series[0] for name in ("cbct", "ct"))
whole, middle = Scan(cbct.volume().hu, ct.volume().hu, cbct.spacing_mm[0]), len(cbct) // 2
scan, blend = whole[np.arange(len(cbct)) != middle], aligned(method, whole, middle)
results = {
    "input": scan.cbct_hu,
    "a constant image": np.full_like(scan.cbct_hu, 40),
    "DiffuCE": restored(method, scan.cbct_hu),
    "HU correction alone": field_corrected(scan, whole[[middle]]),
    "DiffuCE aligned": restored(method, scan.cbct_hu, blend),
}
print(f"Real CBCT, aligned on slice {middle}: kept {list(blend.alignment)}")
show({name: [scan.scores(images_hu)] for name, images_hu in results.items()})
for diameter_mm in (8, 20):
    lesions = lesion_shares(scan.cbct_hu[::3], scan.ct_hu[::3], scan.pixel_mm, diameter_mm, blend)
    print(f"  {diameter_mm} mm lesions keep {lesions}")
