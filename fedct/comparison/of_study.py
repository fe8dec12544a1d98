"""Set the sites' scores side by side, at the coordinator. No image is ever there."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedct.comparison import report, tables
from fedct.comparison.from_mlflow import TrackedStudy, read_study
from fedct.comparison.results import BASELINES, worst_site
from fedct.errors import FedctError, InputError
from fedct.federation.run_files import store_files
from fedct.federation.server_folder import ServerFolder
from fedct.federation.study import Study
from fedct.reports.page import Marked, Section, html_page
from fedct.reports.spreadsheet import csv_file
from fedct.storage.atomic_write import new_folder, require_unused, write_file
from fedct.tracking import COMPARISON, open_store

log = logging.getLogger(__name__)

UNFINISHED = "The study has not finished. These are the scores of its latest round."


@dataclass(frozen=True)
class StudyComparison:
    study: TrackedStudy
    logged: bool  # whether the study's run in MLflow has the report

    def as_json(self) -> dict[str, Any]:
        return _as_json(self.study)


def compare(
    output: Path | str | None = None,
    *,
    study: str | None = None,
    store: str | None = None,
    home: Path | None = None,
) -> StudyComparison:
    """Read a study from MLflow, and add the report, tables and charts to its run. `output` gets a copy of them."""
    if output is not None:
        require_unused(Path(output), folder=True)
    server = ServerFolder.under(home)
    location = store or _own_store(server)
    try:
        client, experiment_id = open_store(location, server.artifacts)
        tracked = read_study(client, experiment_id, study)
    except InputError:
        raise
    except Exception as error:  # its text may hold the URI's password
        raise FedctError(
            f"Cannot read MLflow's store ({type(error).__name__}). Check its URI, and that it runs."
        ) from None
    files = _files(tracked)
    if output is not None:
        with new_folder(Path(output)) as draft:
            _write(files, draft)
    try:
        with TemporaryDirectory() as folder:
            store_files(client, server.artifacts, tracked.run_id, COMPARISON, _write(files, Path(folder)))
    except Exception as error:
        log.warning(
            "MLflow did not take the report (%s). Write it to a folder with -o.", type(error).__name__
        )
        return StudyComparison(tracked, logged=False)
    return StudyComparison(tracked, logged=True)


def _own_store(server: ServerFolder) -> Path | str:
    current = server.current_study()
    if uri := current and Study.read(current.definition).given.get("tracking_uri"):
        return uri
    if not server.tracking_store.exists():
        raise InputError(
            f"There are no results here: {server.tracking_store} does not exist. Run this on the coordinator, or "
            "name its MLflow with --store. At a site, run 'fedct client compare'."
        )
    return server.tracking_store


def _files(study: TrackedStudy) -> dict[str, bytes]:
    charts = {method: report.chart(sites) for method, sites in study.methods.items()}
    sections = [] if study.finished else [Section("", [Marked(UNFINISHED, None)])]
    sections += [report.section(method, sites, charts[method]) for method, sites in study.methods.items()]
    return {
        "report.html": html_page(f"Was joining worth it? The sites of {study.name}", sections),
        "scores.csv": csv_file(tables.spreadsheet_rows(study.methods)),
        "scores.json": json.dumps(_as_json(study), indent=1).encode(),
        **{f"{Path(method).name}.png": chart.png for method, chart in charts.items() if chart},
    }


def _write(files: dict[str, bytes], folder: Path) -> list[Path]:
    for name, content in files.items():
        write_file(folder / name, content)
    return [folder / name for name in files]


def _as_json(study: TrackedStudy) -> dict[str, Any]:
    methods = {}
    for method, sites in study.methods.items():
        worst = {over: worst_site(sites, over) for over in BASELINES[:2]}
        methods[method] = {
            "sites": {one.site: one.as_json() for one in sites},
            "worst_site": {
                over: entry and {"site": entry[0], "gain_db": asdict(entry[1])}
                for over, entry in worst.items()
            },
        }
    return {"study": study.name, "run_id": study.run_id, "finished": study.finished, "methods": methods}
