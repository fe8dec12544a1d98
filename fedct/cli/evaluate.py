"""`fedct evaluate`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedct.cli.options import device_option
from fedct.cli.output import PATH, json_option, printable, progress_display, show, table

if TYPE_CHECKING:
    from fedct.workflows.evaluate import Evaluation
    from fedct.workflows.scorer import Measure


@click.command("evaluate")
@click.argument("images", type=PATH)
@click.option(
    "--reference", type=PATH, required=True, metavar="IMAGES", help="The same slices at normal dose."
)
@click.option(
    "--window",
    "window_hu",
    type=(float, float),
    metavar="LOW HIGH",
    help="Clip both sets to this range of HU; its width is the peak value.  [default: -1000 1000]",
)
@click.option("--body", is_flag=True, help="Score only the body, within the images' field of view.")
@click.option(
    "--score",
    "scores",
    multiple=True,
    metavar="NAME",
    help="Add fsim, vif, nqm, synthrad2023, synthrad2025, vgg16_distance or vgg16_frechet; may be repeated. "
    "The last two download VGG16 once. `all` adds each that the images allow, and downloads nothing.",
)
@click.option(
    "--roi",
    "circles",
    type=(str, float, float, float),
    multiple=True,
    metavar="NAME COLUMN ROW RADIUS",
    help="Measure this circle, in pixels from 0, on every slice. One named background gives the others a CNR.",
)
@click.option("--rois", "roi_file", type=PATH, help="A CSV file of ROIs, each on a slice of its own.")
@click.option("--vgg", help="VGG16's hub id or folder.  [default: timm/vgg16.tv_in1k]")
@device_option
@click.option("--csv", "csv_path", type=PATH, help="Also write the scores to this new file.")
@click.option("--show-paths", is_flag=True, help="Say which reference is which patient. Paths may name them.")
@json_option
def command(
    images: Path,
    reference: Path,
    window_hu: tuple[float, float] | None,
    body: bool,
    scores: tuple[str, ...],
    circles: tuple[tuple[str, float, float, float], ...],
    roi_file: Path | None,
    vgg: str | None,
    device: str,
    csv_path: Path | None,
    show_paths: bool,
    as_json: bool,
) -> None:
    """Score images against their reference, for each patient and with 95% intervals.

    Each is a DICOM file, a folder or a volume. Slices are matched by patient and position.
    PSNR, SSIM, RMSE and MAE are always given.
    """
    from fedct.metrics.roi import Circle
    from fedct.metrics.scores import DEFAULT_WINDOW_HU
    from fedct.storage.atomic_write import require_unused
    from fedct.workflows.evaluate import evaluate
    from fedct.workflows.rois import Roi, read_rois
    from fedct.workflows.score_tables import as_dict, write_csv

    if csv_path:
        require_unused(csv_path)
    rois = [Roi(name, Circle(*numbers)) for name, *numbers in circles] + (
        read_rois(roi_file) if roi_file else []
    )
    window_hu = window_hu or DEFAULT_WINDOW_HU
    with progress_display() as progress:
        result = evaluate(
            images,
            reference,
            window_hu,
            progress,
            body=body,
            scores=scores,
            rois=rois,
            vgg=vgg,
            device=device,
        )
    if csv_path:
        write_csv(result, csv_path, paths=show_paths)
    show(as_dict(result, paths=show_paths) | {"body": body}, _text(result, show_paths), as_json)


def _text(result: Evaluation, show_paths: bool) -> str:
    """A table for each convention, so that no column passes for another's."""
    by_convention = defaultdict(list)
    for measure in result.measures.values():
        by_convention[measure.convention].append(measure)
    blocks = [
        f"{convention}\n{_table(result, measures, with_slices=not index)}"
        for index, (convention, measures) in enumerate(by_convention.items())
    ]
    if result.notes:
        blocks.append("\n".join(result.notes))
    if show_paths:
        places = enumerate((one.place for one in result.per_patient), 1)
        blocks.append("\n".join(printable(f"Patient {number}: {place}") for number, place in places))
    return "\n\n".join(blocks)


def _table(result: Evaluation, measures: Sequence[Measure], *, with_slices: bool) -> str:
    def cells(values: Sequence[float | None]) -> list[str]:
        pairs = zip(values, measures, strict=True)
        return ["-" if value is None else f"{value:z.{measure.decimals}f}" for value, measure in pairs]

    estimates = [result.estimates[measure.key] for measure in measures]
    keys = [measure.key for measure in measures]
    rows: list[list[object]] = [
        [number, one.slices, *cells([one.values.get(key) for key in keys])]
        for number, one in enumerate(result.per_patient, 1)
        if any(key in one.values for key in keys)
    ]
    if len(rows) != 1:
        rows.append(["Mean" if rows else "All", result.slices, *cells([one.mean for one in estimates])])
    if any(one.interval for one in estimates):
        for end, label in enumerate(("95% from", "95% to")):
            rows.append(
                [label, "", *cells([one.interval[end] if one.interval else None for one in estimates])]
            )
        rows.append(["n", "", *(one.n for one in estimates)])
    rows.insert(0, ["Patient", "Slices", *(measure.label for measure in measures)])
    return table(rows if with_slices else [[row[0], *row[2:]] for row in rows])
