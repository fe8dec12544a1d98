"""Denoising beside the authors' way. Ours is the whole call of `denoise`, from DICOM to DICOM, per slice."""

from functools import cache

from timing.rows import Row

_SIDES = "timing.sides.denoising"
_AUTHORS = "the authors' way"
_FEW_SLICES = 3
# oneDNN, ATen and MKL then run as on a CPU that has neither bfloat16 nor AVX-512.
_AVX2 = (
    ("ONEDNN_MAX_CPU_ISA", "AVX2"),
    ("ATEN_CPU_CAPABILITY", "avx2"),
    ("MKL_ENABLE_INSTRUCTIONS", "AVX2"),
)


def ten_steps(bench):
    for job, slices, precision, env in (
        ("Denoise, `paper`, ten steps", _FEW_SLICES, "auto", ()),
        ("The same with `--precision float32`", 1, "float32", ()),
        ("The same held to AVX2", 1, "auto", _AVX2),
    ):
        scan = bench.copies(slices)
        ours = denoised(bench, bench.paper(), scan, steps=10, precision=precision, env=env)
        beside, used = _authors_way(bench, env), ours.found["precision"]
        files = (scan, ours.folder / "out", beside["baseline"].folder / "out.npy")
        error_hu = bench.call(f"{_SIDES}:difference_hu", *files).found
        yield Row(
            job,
            ours.per(slices),
            **beside,
            least_ratio=3.5 if _has_bfloat16(bench, env) and precision == "auto" else 1,
            condition="within 1 HU RMS",
            holds=error_hu <= 1,
            notes=f"A slice, in {used}; {error_hu:.2f} HU RMS",
        )


def default_settings(bench):
    ten, usual = evidence(bench)
    loss_db = max(ten["psnr"][patient] - psnr for patient, psnr in usual["psnr"].items())
    passed = [{key for key, verdict in one["qa"].items() if verdict == "pass"} for one in (ten, usual)]
    lost = sorted(passed[0] - passed[1])
    quality = (
        f"{usual['steps']} steps, {-loss_db:+.2f} dB from ten on the worst patient; {len(passed[1])} of "
        f"{len(usual['qa'])} checks pass, {len(passed[0])} at ten" + "".join(f"; lost {key}" for key in lost)
    )
    for job, slices, env in (
        ("Denoise, `paper`, default settings", 3 * _FEW_SLICES, ()),
        ("The same held to AVX2", _FEW_SLICES, _AVX2),
    ):
        ours = denoised(bench, bench.paper(), bench.copies(slices), env=env)
        yield Row(
            job,
            ours.per(slices),
            **_authors_way(bench, env),
            least_ratio=15 if _has_bfloat16(bench, env) else 5,
            condition="within 0.1 dB, same `qa` checks",
            holds=loss_db <= 0.1 and not lost,
            notes=f"A slice, in {ours.found['precision']}" + ("" if env else f"; {quality}"),
        )


def starter(bench):
    slices = bench.sizes.slices
    job, ours = f"Denoise, starter, {slices} slices", denoise_command(bench, slices).per(slices)
    yield Row(job, ours, **_authors_way(bench, ()), least_ratio=100, notes="A slice; the whole command")
    for preset, count in (("paper", _FEW_SLICES), ("compact", 10 * _FEW_SLICES)):
        red_cnn, name = bench.untrained("redcnn", preset), f"RED-CNN `{preset}`"
        fast = denoised(bench, red_cnn, bench.copies(count))
        yield Row(
            "The same", ours, fast.per(count), f"{name} by fedct, {fast.found['precision']}", least_ratio=1
        )
        yield Row("The same", ours, **_plain(bench, red_cnn, 1, (), f"{name}, plain float32"), least_ratio=1)


def evidence(bench):
    """PSNR and the acceptance checks, at ten steps and at the model's default."""
    arguments = (bench.paper(), bench.pairs(), max(bench.sizes.qa_repeats))
    return [bench.kept(f"{_SIDES}:quality", *arguments, steps) for steps in (10, None)]


def denoised(bench, model, scan, **options):
    return bench.call("fedct.workflows.denoise:denoise", scan, "out", model=model, **options)


@cache
def denoise_command(bench, slices):
    return bench.command("denoise", bench.series(slices) / "quarter", "-o", "out", "--model", bench.starter)


@cache
def _has_bfloat16(bench, env):
    """Asked of the machine, so that a model which falls back to float32 does not lower its own target."""
    return bench.call("timing.sides.inputs:machine", env=env).found["fastest"] == "bfloat16"


def _authors_way(bench, env):
    return _plain(bench, bench.paper(), 10, env, _AUTHORS)


@cache
def _plain(bench, model, steps, env, name):
    arguments = (f"{_SIDES}:plain", model, bench.copies(1), steps)
    baseline, tuned = (bench.call(*arguments, allocator, env=env) for allocator in (False, True))
    return {"baseline": baseline, "tuned": tuned, "beside": name}
