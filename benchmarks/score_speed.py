"""Each score's CPU time and value beside an outside implementation's. Run it with OMP_NUM_THREADS=1.

python benchmarks/score_speed.py LOW_DOSE NORMAL_DOSE CBCT CT OUTSIDE

OUTSIDE is a folder of other people's code, kept out of fedct's environment. What it lacks is not compared.
  pip install --no-deps --target OUTSIDE piq torchmetrics lightning-utilities lpips
  synthrad2023.py, synthrad2025.py   image_metrics.py of SynthRAD2023/metrics and SynthRAD2025/evaluation
  nqm_modified.m, ctf.m              of MeTriX MuX; they need Octave
"""

import importlib
import importlib.util
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import scipy.io
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torch import nn

from fedct.core.perceptual import ALL_TENSOR_NAMES
from fedct.metrics.frechet import Moments, frechet_distance
from fedct.metrics.fsim import fsim
from fedct.metrics.grey import GreyPair
from fedct.metrics.nqm import VIEWING_ANGLE_DEG, nqm
from fedct.metrics.scores import DEFAULT_WINDOW_HU, score_slice
from fedct.metrics.synthrad import synthrad_scores
from fedct.metrics.vgg import Vgg16
from fedct.metrics.vif import vif
from fedct.progress import silent
from fedct.storage.vgg_weights import DEFAULT_VGG, load_vgg
from fedct.workflows.match_slices import match_slices
from fedct.workflows.scans import in_body

low, normal, cbct, ct, outside = map(Path, sys.argv[1:])
sys.path.append(str(outside))


def read(images, reference):
    pairs = match_slices(images, reference, silent)
    return [tuple(np.nan_to_num(one.read(), nan=-1024) for one in pair) for pair in pairs]


def other(module):
    """Without running its package's __init__, which would import torchvision."""
    if not (spec := importlib.util.find_spec(package := module.partition(".")[0])):
        raise ModuleNotFoundError(package)
    if package == "piq":
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(module)


def timed(score, cases, runs=3):
    """The values, and the least CPU time for one case."""
    times_ms = []
    for _ in range(runs):
        start_s = time.process_time()
        values = [score(*case) for case in cases]
        times_ms.append(1e3 * (time.process_time() - start_s) / len(cases))
    return np.array(values, float), min(times_ms)


def compare(name, ours, whose, theirs, slices=1):
    values, ours_ms = ours
    line = f"{name}: {values.mean(0).round(4)}, {ours_ms / slices:.1f} ms"
    try:
        expected, theirs_ms = theirs()
    except (ModuleNotFoundError, FileNotFoundError) as lack:
        print(f"{line}; {whose} is missing ({lack})")
        return
    difference = np.abs(values - expected).max()
    print(
        f"{line}; {whose} {theirs_ms / slices:.1f} ms, {theirs_ms / ours_ms:.1f}x, differs by {difference:.0e}"
    )


def grey(*hu):
    return GreyPair.of(*hu, DEFAULT_WINDOW_HU)


def plain(*hu):
    scores = score_slice(*hu)
    return scores.psnr, scores.ssim


def scikit_image(x, y):
    return peak_signal_noise_ratio(y, x, data_range=255), structural_similarity(x, y, data_range=255)


def in_torch(module, name, **options):
    score = partial(getattr(other(module), name), **options)
    return timed(score, tensors, runs=2)


def octave():
    (outside / "nqm_modified.m").stat()
    with tempfile.TemporaryDirectory() as folder:
        scipy.io.savemat(f"{folder}/greys.mat", {"g": np.moveaxis(greys, (0, 1), (3, 2))})
        script = (
            "load greys.mat; n = size(g, 4); start = cputime; for k = 1:n "
            f"printf('%.12f ', nqm_modified(g(:,:,2,k), g(:,:,1,k), {VIEWING_ANGLE_DEG}, 0)); end; "
            "disp(1000 * (cputime - start) / n)"
        )
        command = ["octave-cli", "--path", outside.absolute(), "--eval", script]
        printed = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout
    *values, ms = map(float, printed.split())
    return np.array(values), ms


def organisers(year):
    sys.modules["evalutils.io"] = MagicMock()  # only loads files
    metrics = other(f"synthrad{year}").ImageMetrics()

    def score(image, reference, mask):
        volumes = reference, image, mask
        structure = metrics.ssim(*volumes) if year == 2023 else metrics.ms_ssim(*volumes)[1]
        return metrics.mae(*volumes), metrics.psnr(*volumes, use_population_range=True), structure

    return timed(score, [volumes], runs=1)


def lpips():
    """The package asks torchvision only for VGG16's layers, so these stand in."""
    layers = []
    for name in ALL_TENSOR_NAMES[::2]:
        layers += [nn.MaxPool2d(2)] * (len(layers) < int(name.split(".")[1]))
        layers += [nn.Conv2d(*weights[name].shape[1::-1], 3, padding=1), nn.ReLU()]
    network = nn.ModuleDict({"features": nn.Sequential(*layers)})
    network.load_state_dict(weights)
    sys.modules["torchvision"] = MagicMock(**{"models.vgg16.return_value": network})
    distance = other("lpips").LPIPS(net="vgg", lpips=False, verbose=False)
    del sys.modules["torchvision"]
    return timed(lambda x, y: distance(x / 255, y / 255, normalize=True).item(), tensors[:2], runs=1)


def frechet(*sets):
    moments = Moments(), Moments()
    for own, vectors in zip(moments, sets, strict=True):
        for vector in vectors:
            own.add(vector)
    return frechet_distance(*moments)


def torchmetrics_frechet():
    distance = other("torchmetrics.image.fid")._compute_fid
    return timed(
        lambda *sets: distance(*(f(torch.tensor(s).T) for s in sets for f in moments)), [features], 1
    )


pairs = read(low, normal)
greys = np.array([grey(*pair)[:2] for pair in pairs])
tensors = torch.tensor(greys).float()[:, :, None, None]
print(f"{len(pairs)} pairs of {greys.shape[2:]}. Mean, CPU time for one, largest difference:")
compare("PSNR, SSIM", timed(plain, pairs), "scikit-image", lambda: timed(scikit_image, greys))
ours = timed(lambda *hu: fsim(grey(*hu)), pairs)
compare("FSIM", ours, "piq", lambda: in_torch("piq.fsim", "fsim", data_range=255, chromatic=False))
ours = timed(lambda *hu: vif(grey(*hu)), pairs)
compare("VIF", ours, "piq", lambda: in_torch("piq.vif", "vif_p", data_range=255))
compare(
    "VIF",
    ours,
    "torchmetrics",
    lambda: in_torch("torchmetrics.functional.image", "visual_information_fidelity"),
)
compare("NQM", timed(lambda *hu: nqm(grey(*hu)), pairs), "Octave", octave)

images_hu, references_hu = map(np.array, zip(*read(cbct, ct), strict=True))
volumes = images_hu, references_hu, ~np.isnan(in_body(references_hu, images_hu))
for year in (2023, 2025):
    ours = timed(
        partial(synthrad_scores, shape=images_hu.shape, year=year), [[zip(*volumes, strict=True)]], 1
    )
    compare(f"SynthRAD {year}", ours, "the organisers", partial(organisers, year), len(images_hu))

weights = load_vgg(DEFAULT_VGG, ALL_TENSOR_NAMES)
vgg = Vgg16(weights)
compare("VGG16 distance", timed(lambda *hu: vgg.compare(grey(*hu)).distance, pairs[:2], 1), "lpips", lpips)

rng = np.random.default_rng(0)
features = rng.normal(size=(2, 1000, 512)) * [[[1]], [[1.1]]]
moments = partial(torch.mean, dim=1), torch.cov
compare("Fréchet, 1,000 random vectors", timed(frechet, [features], 1), "torchmetrics", torchmetrics_frechet)
for count in (10, 100, 1000):
    reference = rng.normal(size=(count, 512))
    image = 0.8 * reference + 0.6 * rng.normal(size=reference.shape)
    print(f"Fréchet of {count} noisy copies with one distribution, truly 0: {frechet(image, reference):.0f}")
