"""An evaluation as JSON and CSV. A patient is a number in both, so that they can be passed on."""

from pathlib import Path

from fedct.reports.spreadsheet import csv_file
from fedct.storage.atomic_write import write_file
from fedct.workflows.evaluate import Evaluation
from fedct.workflows.scorer import Measure


def as_dict(result: Evaluation, *, paths: bool = False) -> dict[str, object]:
    """`paths` adds each patient's reference, which may name them."""
    return {key: one.mean for key, one in result.estimates.items()} | {
        "window": list(result.window_hu),
        "patients": result.patients,
        "slices": result.slices,
        "scores": {
            key: {
                "mean": one.mean,
                "interval": one.interval,
                "n": one.n,
                "window": result.measures[key].window_hu,
                "convention": _convention(result.measures[key]),
            }
            for key, one in result.estimates.items()
        },
        "per_patient": [
            {"patient": number, "slices": one.slices}
            | {key: one.values.get(key) for key in result.estimates}
            | ({"path": str(one.place)} if paths else {})
            for number, one in enumerate(result.per_patient, 1)
        ],
        "notes": list(result.notes),
    }


def write_csv(result: Evaluation, path: Path, *, paths: bool = False) -> None:
    """A row for each patient and score, and for each mean. Every row names its convention. Overwrites nothing."""
    heading = ["score", "patient", "value", "ci95_low", "ci95_high", "n", "window_low_hu", "window_high_hu"]
    rows: list[list[str | float | None]] = [[*heading, "convention", "note", *["path"] * paths]]
    for key, overall in result.estimates.items():
        measure = result.measures[key]
        note = " ".join(note for note in result.notes if key in note.replace(",", " ").split())
        terms = [*(measure.window_hu or (None, None)), _convention(measure), note]
        rows += [
            [key, number, one.values[key], None, None, 1, *terms, *[str(one.place)] * paths]
            for number, one in enumerate(result.per_patient, 1)
            if key in one.values
        ]
        rows.append(
            [key, "all", overall.mean, *(overall.interval or (None, None)), overall.n, *terms, *[""] * paths]
        )
    write_file(path, csv_file(rows))


def _convention(measure: Measure) -> str:
    return measure.convention.replace("\n", " ")
