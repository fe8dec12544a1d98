"""Time fedct beside its baselines, with peak memory. docs/benchmarks.md gives each row's method.

python benchmarks/speed.py --sites SITES --pairs MAYO --work WORK [JOB]...
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from timing.bench import FULL, QUICK, Bench
from timing.jobs import calibration, commands, denoising, federation, images, training
from timing.rows import Row, table


def prepare_training(bench):
    training.searched(bench)
    return []


def prepare(bench):
    """All that is slow and is no timing, so it can run on a busy machine. Other jobs make what they lack."""
    for make in (training.searched, calibration.losses, denoising.evidence, Bench.series, Bench.export):
        make(bench)
    return []


USUAL_JOBS = {
    "ten-steps": denoising.ten_steps,
    "default": denoising.default_settings,
    "starter": denoising.starter,
    "training": training.to_gain,
    "perceptual": calibration.perceptual,
    "simulate": images.simulate,
    "rounds": federation.rounds,
    "start-up": commands.start_up,
    "denoise": commands.denoise,
    "calibrate": commands.calibrate,
    "train": commands.train,
    "qa": commands.qa,
    "export": commands.export,
    "evaluate": images.evaluate,
    "check": images.check,
}
JOBS = USUAL_JOBS | {
    "dicom": images.dicom,
    "memory": commands.memory,
    "prepare-training": prepare_training,
    "prepare": prepare,
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"{', '.join(JOBS)}; by default up to check")
    parser.add_argument("--sites", type=absolute, help="routine CT of several patients")
    parser.add_argument("--pairs", type=absolute, help="holds PATIENT/quarter and PATIENT/full")
    parser.add_argument("--work", type=absolute, required=True, help="for speed.json, and all that is kept")
    parser.add_argument("--starter", type=model_name, default="starter")
    parser.add_argument("--paper", type=absolute, help="a `paper` model; otherwise one is trained briefly")
    parser.add_argument(
        "--patience", type=float, help=f"stop the authors' training at this many times ours ({FULL.patience})"
    )
    parser.add_argument("--quick", action="store_true", help="tiny generated inputs, to try the jobs")
    options = parser.parse_intermixed_args()
    if unknown := set(options.jobs) - JOBS.keys():
        parser.error(f"There is no job {min(unknown)!r}. Choose from: {', '.join(JOBS)}.")
    if not options.quick and not (options.sites and options.pairs):
        parser.error("Give --sites and --pairs, or --quick.")
    for path in (options.sites, options.pairs, options.paper):
        if path and not path.exists():
            parser.error(f"There is no {path}.")
    return options


def absolute(text):
    return Path(text).absolute()


def model_name(text):
    return absolute(text) if Path(text).is_file() else text


def run_job(name, bench):
    """Its rows. If it fails, those that it had finished, and one that says so."""
    rows = []
    try:
        for row in JOBS[name](bench):
            rows.append(row)
    except Exception:
        traceback.print_exc()
        rows.append(Row(name, None, notes="Its error is on standard error"))
    return rows


def main():
    options = parse_arguments()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that children end too
    work = options.work / "quick" if options.quick else options.work
    work.mkdir(parents=True, exist_ok=True)
    report, rows = work / "speed.json", []
    with tempfile.TemporaryDirectory(dir=work, prefix="scratch-") as scratch:
        bench = Bench(options, QUICK if options.quick else FULL, work, Path(scratch))
        machine = bench.call("timing.sides.inputs:machine").found | {"load": round(os.getloadavg()[0], 2)}
        for name in options.jobs or USUAL_JOBS:
            began_s = time.perf_counter()
            rows += (own := run_job(name, bench))
            took_s = time.perf_counter() - began_s
            print(f"{name} took {took_s:.0f} s", file=sys.stderr, flush=True)
            # A job that is run alone replaces only its own entry.
            earlier = json.loads(report.read_text()) if report.exists() else {}
            entry = {"machine": machine, "took_s": took_s, "rows": [row.record() for row in own]}
            report.write_text(json.dumps(earlier | {name: entry}, indent=2))
    if rows:
        print(", ".join(f"{key}: {value}" for key, value in machine.items()), table(rows), sep="\n\n")
    return any(row.ours is None for row in rows)


if __name__ == "__main__":
    sys.exit(main())
