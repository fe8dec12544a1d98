"""The authors' one-shot learning: Adam on softmax weights over the images after each of ten steps."""

import time
from itertools import islice

import torch
import torch.nn.functional as F

from fedct.core.calibration import fit_blend
from fedct.core.hardware import choose_device
from fedct.core.hounsfield import AIR_HU
from fedct.core.inference import Restorer
from fedct.core.perceptual import Perceptual, vgg_blocks
from fedct.storage.model_file import load_model
from fedct.storage.vgg_weights import DEFAULT_VGG, load_vgg
from fedct.workflows.fit_slice import CalibrationSlices

_IMAGES, _BATCH, _STRIDE_PX, _RATE = 10, 8, 32, 2e-3
_TIMED_STEPS = 2


def adam_step(low, full, patch_px, allocator):
    """VGG16 is frozen and runs once for all three layers, which is the least that their recipe needs."""
    if allocator:
        choose_device("cpu")
    vgg, slices = load_vgg(DEFAULT_VGG), CalibrationSlices.read(low, full)
    # A step's cost does not depend on the images, so blends of the pair stand in for a model's.
    images_hu = torch.lerp(slices.low_hu, slices.normal_hu, torch.linspace(0, 1, _IMAGES + 1)[:, None, None])
    images = (images_hu.nan_to_num(AIR_HU) + 1024) / 4096
    patches = images.unfold(1, patch_px, _STRIDE_PX).unfold(2, patch_px, _STRIDE_PX).flatten(1, 2)

    def features(grey):
        return islice(vgg_blocks(vgg, grey[:, None].expand(-1, 3, -1, -1)), 1, 4)

    def loss(weights):
        batch = patches[:, torch.randint(patches.shape[1], (_BATCH,))]
        blended = torch.tensordot(weights, batch[:-1], 1)
        return 0.5 * sum(map(F.l1_loss, features(blended), features(batch[-1]), strict=True))

    steps, times_s = _adam(loss), []
    for _ in range(_TIMED_STEPS):
        began_s = time.perf_counter()
        next(steps)
        times_s.append(time.perf_counter() - began_s)
    return {"seconds": min(times_s)}  # the first also warms up


def crop_losses(model, low, full, crop_px, adam_steps):
    """Each side's loss on the half of a central crop that both fit, and on the other half."""
    restorer, slices = (
        Restorer(load_model(model).method, choose_device("cpu")),
        CalibrationSlices.read(low, full),
    )
    crop = tuple(slice((side_px - crop_px) // 2, (side_px + crop_px) // 2) for side_px in slices.low_hu.shape)
    low_hu, full_hu = slices.low_hu[crop].expand(1, 3, -1, -1), slices.normal_hu[crop]
    objective, found = Perceptual(load_vgg(DEFAULT_VGG), restorer.device), {}
    for name, steps in (("default", None), ("ten", _IMAGES)):
        schedule = restorer.method.schedule(steps)
        candidates_hu = restorer.candidates(low_hu, schedule)[0]
        blended_hu = fit_blend(candidates_hu, full_hu, schedule, objective).blend.mix(candidates_hu)
        found[name] = [float(loss(torch.ones(1))) for loss in objective(blended_hu[None], full_hu)]
    halves = objective(candidates_hu[1:], full_hu)  # the input is not among their images
    *_, weights = islice(_adam(halves[0]), adam_steps)
    return found | {"authors": [float(loss(weights)) for loss in halves]}


def _adam(loss):
    """The weights after each step."""
    logits = torch.zeros(_IMAGES, requires_grad=True)
    optimiser = torch.optim.Adam([logits], _RATE)
    while True:
        optimiser.zero_grad()
        loss(logits.softmax(0)).backward()
        optimiser.step()
        yield logits.detach().softmax(0)
