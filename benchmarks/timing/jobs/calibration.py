"""Perceptual calibration, beside the authors' Adam steps."""

from dataclasses import replace

from timing.rows import Row

_SIDES = "timing.sides.calibration"


def perceptual(bench):
    pair, model, sizes, found = bench.pair(), bench.paper(), bench.sizes, losses(bench)
    steps = (
        bench.call(f"{_SIDES}:adam_step", *pair, sizes.patch_px, allocator) for allocator in (False, True)
    )
    baseline, tuned = (replace(step, seconds=sizes.adam_steps * step.seconds) for step in steps)
    for job, name, sampling_steps in (
        ("Perceptual calibration, `paper`, default settings", "default", None),
        ("The same on ten steps", "ten", 10),
    ):
        options = {"objective": "perceptual", "model": model, "output": "out.json", "steps": sampling_steps}
        (fitted, judged), (their_fitted, their_judged) = found[name], found["authors"]
        yield Row(
            job,
            bench.call("fedct.workflows.calibrate:calibrate", *pair, **options),
            baseline,
            f"{sizes.adam_steps:,} Adam steps",
            tuned,
            least_ratio=1000,
            condition="at an equal or lower loss",
            holds=fitted <= their_fitted,
            notes=f"Loss on a crop {fitted:.4f}, theirs {their_fitted:.4f}; "
            f"where neither was fitted {judged:.4f}, theirs {their_judged:.4f}",
        )


def losses(bench):
    sizes = bench.sizes
    return bench.kept(f"{_SIDES}:crop_losses", bench.paper(), *bench.pair(), sizes.crop_px, sizes.adam_steps)
