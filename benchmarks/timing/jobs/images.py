"""The work on images that needs no model, beside pydicom and scikit-image."""

from timing.jobs.commands import both
from timing.rows import Row


def simulate(bench):
    small, large = (bench.series(slices) / "full" for slices in (1, bench.sizes.slices))
    radon, slices = bench.call("timing.sides.plain_skimage:simulate", large), bench.sizes.slices

    def runs(scan):
        command = bench.command("simulate", scan, "-o", "out", "--dose", 0.25)
        return command, bench.call("fedct.workflows.simulate:simulate", scan, "out", 0.25)

    beside = {"baseline": radon, "beside": "`radon` and `iradon`"}
    per_slice = (run.per(slices) for run in runs(large))
    yield from both(f"`simulate`, {slices} slices", *per_slice, **beside, least_ratio=10, notes="A slice")
    yield from both("`simulate`, 1 slice", *runs(small), **beside)


def evaluate(bench):
    for slices in (1, bench.sizes.slices):
        low, full = (bench.series(slices) / dose for dose in ("quarter", "full"))
        yield from both(
            f"`evaluate`, {slices} slice(s)",
            bench.command("evaluate", low, "--reference", full),
            bench.call("fedct.workflows.evaluate:evaluate", low, full),
            baseline=bench.call("timing.sides.plain_skimage:evaluate", low, full),
            beside="pydicom and scikit-image",
        )


def check(bench):
    function = "fedct.workflows.check_data:check_data"
    for folder in (bench.sites(), bench.export()):
        loop = bench.call("timing.sides.plain_pydicom:index", folder)
        job, beside = f"`data check`, {loop.found:,} files", {"baseline": loop, "beside": "a pydicom loop"}
        first = bench.command("data", "check", folder), bench.call(function, folder)
        yield from both(job, *first, **beside)
    home = first[0].home
    again = bench.command("data", "check", folder, env=home), bench.call(function, folder, env=home)
    yield from both(f"{job}, again", *again, **beside)


def dicom(bench):
    parts = "timing.sides.dicom_parts"
    for job, part, beside in (
        ("Index a slice", "index", "pydicom"),
        ("Index and read a slice", "read", "pydicom"),
        ("Score a slice", "score", "scikit-image"),
    ):
        yield Row(
            job, *(bench.call(f"{parts}:{part}", bench.sites(), plain) for plain in (False, True)), beside
        )
    yield Row("Read and write a slice", bench.call(f"{parts}:write", bench.sites()))
