"""An acceptance test's result as a page, a spreadsheet and JSON. It names no patient, file or folder."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fedct.core.protocol import Degradation
from fedct.metrics.acceptance.acceptance import EDGES, Acceptance
from fedct.metrics.acceptance.checks import Check, Tolerances, Verdict
from fedct.metrics.acceptance.readings import PROFILE_MM
from fedct.reports import page
from fedct.reports.page import Marked, Section, Table, html_page
from fedct.reports.spreadsheet import csv_file
from fedct.storage.atomic_write import new_folder, write_file
from fedct.workflows import qa_plots

_MARKS: dict[Verdict, page.Verdict | None] = {"pass": "good", "unsure": None, "fail": "bad"}
_DECIMALS = {"HU": 1, "1/mm": 3, "d'": 2}


@dataclass(frozen=True)
class Conditions:
    method: str
    model_id: str
    applied: str  # in the words of a denoised series' Derivation Description
    calibration: str
    precision: str
    degradation: Degradation
    dose_fraction: float | None  # of what was simulated
    phantom: str
    anatomy: str
    seed: int
    created: str  # ISO 8601, UTC


@dataclass(frozen=True)
class QaReport:
    conditions: Conditions
    tolerances: Tolerances
    result: Acceptance
    folder: Path

    @property
    def page(self) -> Path:
        return self.folder / "report.html"

    @property
    def names(self) -> dict[str, str]:
        """What the three kinds of image are called."""
        normal = "CT" if self.conditions.degradation == "cone_beam" else "Normal dose"
        return {"normal": normal, "input": "Input", "restored": "Restored"}

    def headline(self) -> str:
        verdicts = [check.verdict for check in self.result.checks.values()]
        failed, unsure, count = verdicts.count("fail"), verdicts.count("unsure"), len(verdicts)
        if failed:
            return (
                f"FAIL: {failed} of {count} checks out of tolerance{f', and {unsure} unsure' * bool(unsure)}."
            )
        if unsure:
            return f"UNSURE: {unsure} of {count} checks too close to a limit to tell. Raise --repeats."
        return f"PASS: all {count} checks within tolerance."

    def facts(self) -> list[str]:
        said, anatomy = self.conditions, self.result.anatomy.input
        scan = f"{100 * said.dose_fraction:.3g}% dose" if said.dose_fraction else "a cone-beam scan"
        return [
            f"Tested: {said.applied}, in {said.precision}. Calibration: {said.calibration}.",
            f"Phantom: {len(self.result.phantom.input)} slices, {said.phantom}. "
            f"Anatomy: {anatomy.lesions.sum()} lesions in {len(anatomy)} slices of {said.anatomy}. "
            f"Simulated: {scan}, seed {said.seed}.",
        ]

    def rows(self) -> list[list[str]]:
        heading = ["Check", *self.names.values(), "Change", "Tolerance", "Verdict"]
        return [heading, *map(_row, self.result.checks.values())]

    def summary(self) -> dict[str, Any]:
        checks = {key: _figures(check) for key, check in self.result.checks.items()}
        tolerances = asdict(self.tolerances)
        return {
            "verdict": self.result.verdict,
            **asdict(self.conditions),
            "tolerances": tolerances,
            "checks": checks,
        }


def write_report(report: QaReport) -> None:
    summary = report.summary()
    checks = [{"check": key, **figures} for key, figures in summary["checks"].items()]
    files = {
        report.page.name: html_page("Physics acceptance report", _sections(report)),
        "report.json": json.dumps(summary, indent=2, allow_nan=False).encode(),
        "checks.csv": csv_file([list(checks[0]), *(list(check.values()) for check in checks)]),
        "curves.csv": csv_file(_curves(report.result)),
    }
    with new_folder(report.folder) as draft:
        for name, content in files.items():
            write_file(draft / name, content)


def _figures(check: Check) -> dict[str, str | float | None]:
    return {
        "title": check.title,
        "unit": check.unit,
        "normal": check.normal,
        "input": check.input,
        "restored": check.restored,
        "judged_as": "ratio" if check.ratio else "difference",
        "value": check.judged.mean,
        "margin": check.judged.margin,
        "low": check.low,
        "high": check.high,
        "verdict": check.verdict,
    }


def _row(check: Check) -> list[str]:
    figures = (check.normal, check.input, check.restored)
    shown = ["-" if value is None else f"{value:z.{_DECIMALS[check.unit]}f}" for value in figures]
    change, limits = f"{check.judged:+z.1f} HU", f"±{check.high or 0:g} HU"
    if check.ratio:
        change = f"{100 * (check.judged.mean - 1):+z.1f} ± {100 * (check.judged.margin or 0):.1f}%"
        low, high = (None if one is None else f"{100 * (one - 1):z.3g}%" for one in (check.low, check.high))
        limits = f"±{high}" if low and high else f"≥ {low}" if low else f"≤ {high}"
    return [f"{check.title} ({check.unit})", *shown, change, limits, check.verdict]


def _curves(result: Acceptance) -> list[list[str | float]]:
    rows: list[list[str | float]] = [["curve", "images", "x", "y"]]
    for images, phantom in vars(result.phantom).items():
        curves = {"lesion_hu_by_mm": (PROFILE_MM, getattr(result.anatomy, images).profile_hu())}
        if phantom:
            spectrum = phantom.spectrum()
            curves["nps_hu2_mm2_by_per_mm"] = spectrum.frequency_per_mm, spectrum.power_hu2_mm2
            for rod in EDGES:
                transfer = phantom.transfer(rod)
                curves[f"ttf_{abs(rod.contrast_hu):g}_by_per_mm"] = transfer.frequency_per_mm, transfer.share
        for name, (xs, ys) in curves.items():
            rows += ([name, images, float(x), float(y)] for x, y in zip(xs, ys, strict=True))
    return rows


def _sections(report: QaReport) -> list[Section]:
    result, names, (heading, *rows) = report.result, report.names, report.rows()
    marked: list[list[str | Marked]] = [
        [
            title,
            *(cell.replace(" ", "\N{NO-BREAK SPACE}") for cell in cells),
            Marked(verdict, _MARKS[one.verdict]),
        ]
        for (title, *cells, verdict), one in zip(rows, result.checks.values(), strict=True)
    ]
    base = "the input"
    if report.conditions.degradation == "cone_beam":
        base = "the CT, or for noise and detectability from the input"
    own_limits = report.tolerances != Tolerances.usual(report.conditions.degradation)
    notes = (
        f"Each change is from {base}, with its 95% "
        "interval. A check passes or fails only if its whole interval does. The tolerances are "
        f"{'changed from those that fedct sets' if own_limits else 'those that fedct sets'}. "
        f"Made {report.conditions.created}. For research use only: a pass is no clinical validation."
    )
    headline = Marked(report.headline(), "good" if result.verdict == "pass" else "bad")
    return [
        Section("", [headline, *report.facts(), Table([heading, *marked]), notes]),
        Section("CT numbers", [qa_plots.phantoms(result, names), qa_plots.biases(result)]),
        Section(
            "Noise",
            [
                "A spectrum that leans to low frequencies looks blotchy, even where there is less noise.",
                qa_plots.spectra(result, names),
            ],
        ),
        Section(
            "Resolution",
            [
                "A model that is not linear keeps strong edges better than faint ones. f50 is where a curve halves. "
                "The edges are inserted, so the input's curve says nothing of a scanner's own resolution.",
                qa_plots.transfers(result, names),
            ],
        ),
        Section(
            "Faint lesions",
            [
                "Left: how well a channelised Hotelling observer finds a sphere in the phantom. "
                "Right: what is left of the spheres that were inserted into patients.",
                qa_plots.lesions(result, names),
            ],
        ),
    ]
