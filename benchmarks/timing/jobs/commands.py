"""The commands that need a model, each as a command and as a function, on a small and a large input."""

import json
from operator import attrgetter

from timing.jobs.denoising import denoise_command, denoised
from timing.rows import Row

_MOST_START_S = 1.5


def both(job, command, function, **beside):
    """A command counts from its process's start, and a function from its call."""
    return [Row(f"{job}: command", command, **beside), Row(f"{job}: Python", function, **beside)]


def start_up(bench):
    words = ("denoise", bench.series(1) / "quarter", "-o", "out", "--model", bench.starter)
    runs = [
        (bench.command(*words), bench.python("-c", "import torch"), bench.command("--help"))
        for _ in range(bench.sizes.starts)
    ]
    ours, torch_alone, helping = (min(side, key=attrgetter("seconds")) for side in zip(*runs, strict=True))
    more_s = ours.seconds - torch_alone.seconds
    yield Row(
        "Start-up: denoise one slice",
        ours,
        torch_alone,
        "`import torch`",
        condition=f"at most {_MOST_START_S} s more",
        holds=more_s <= _MOST_START_S,
        notes=f"{more_s:.2f} s more",
    )
    yield Row("`fedct --help`", helping)


def denoise(bench):
    for slices in (1, bench.sizes.slices):
        scan = bench.series(slices) / "quarter"
        runs = denoise_command(bench, slices), denoised(bench, bench.starter, scan)
        yield from both(f"`denoise`, starter, {slices} slice(s)", *runs)


def calibrate(bench):
    low, full = bench.pair()
    for name, model in _models(bench):
        yield from both(
            f"`calibrate`, {name}",
            bench.command("calibrate", "--ldct", low, "--ndct", full, "--model", model, "-o", "out.json"),
            bench.call("fedct.workflows.calibrate:calibrate", low, full, model=model, output="out.json"),
        )


def train(bench):
    steps = bench.sizes.train_steps
    for slices in (3, bench.sizes.slices):
        scan = bench.series(slices) / "full"
        yield from both(
            f"`train`, `tiny`, {steps} steps, {slices} slices",
            bench.command("train", "--data", scan, "-o", "out", "--preset", "tiny", "--steps", steps),
            bench.call("fedct.workflows.train:train", scan, "out", preset="tiny", steps=steps),
        )


def qa(bench):
    for repeats in bench.sizes.qa_repeats:
        # It exits with 1 for a check that does not pass, as for an error. Only the first leaves a report.
        words = ("qa", "-o", "out", "--model", bench.starter, "--repeats", repeats)
        command = bench.command(*words, exit_codes=(0, 1))
        verdict = json.loads((command.folder / "out/report.json").read_text())["verdict"]
        function = bench.call("fedct.workflows.qa:qa", "out", model=bench.starter, repeats=repeats)
        yield from both(f"`qa`, starter, {repeats} repeats", command, function, notes=f"Verdict: {verdict}")


def export(bench):
    for name, model in _models(bench):
        yield from both(
            f"`model export`, {name}",
            bench.command("model", "export", model, "-o", "out"),
            bench.call("fedct.federation.export:export_model", model, "out"),
        )


def memory(bench):
    """Whether memory grows with a series. A `tiny` model lets the images' share show."""
    model = ("--model", bench.untrained("corediff", "tiny"))
    (config := bench.scratch / "memory.yaml").write_text("data: {memory_mb: 200}")
    for slices in bench.sizes.memory_slices:
        low, full = (bench.series(slices) / dose for dose in ("quarter", "full"))
        steps = 2 * bench.sizes.train_steps
        training = ("train", "--data", full, "-o", "out", "--preset", "tiny", "--steps", steps)
        for job, words in {
            "`denoise` to DICOM": ("denoise", low, "-o", "out", *model),
            "`denoise` to NIfTI": ("denoise", low, "-o", "out.nii", *model),
            "`evaluate`": ("evaluate", low, "--reference", full),
            "`simulate`": ("simulate", full, "-o", "out", "--dose", 0.25),
            "`train`, first": (*training, "--config", config),
        }.items():
            yield Row(f"{job}, {slices} slices", last := bench.command(*words))
        yield Row(f"`train`, from the cache, {slices} slices", bench.command(*words, env=last.home))


def _models(bench):
    """These commands take one slice or none, so it is the model that is small or large."""
    return ("starter", bench.starter), ("`paper`", bench.paper())
