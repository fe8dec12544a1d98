"""A model's PSNR beside the input and the best Gaussian blur: python benchmarks/quality.py MODEL SITES PAIRS"""

import sys
from pathlib import Path

from real_data import best_blur_psnr, load_pairs, load_sites, psnr, restored_psnr

from fedct.core.hardware import choose_device
from fedct.storage.model_file import load_model
from fedct.workflows.score_site import score_model

model, sites, pairs = sys.argv[1:]
method = load_model(Path(model)).method


def show(name, low_hu, normal_hu, model_db):
    input_db, blur_db = psnr(low_hu, normal_hu), best_blur_psnr(low_hu, normal_hu)
    print(
        f"{name}: input {input_db:.2f} dB, best blur {blur_db:.2f}, model {model_db:.2f}; "
        f"{model_db - input_db:+.2f} over the input, {model_db - blur_db:+.2f} over the blur"
    )


for name, data in load_sites(sites).items():
    for one in data.held_out:
        scored, scores = list(one.scored), score_model(method, [one], choose_device())
        degraded, reference_hu = one.load()
        show(name, degraded.hu[scored], reference_hu[scored], scores.restored.psnr)
for name, (low, normal) in load_pairs(pairs).items():
    slices_hu = ([series.read(index) for index in range(len(series))] for series in (low, normal))
    show(name, *slices_hu, restored_psnr(method, low, normal))
