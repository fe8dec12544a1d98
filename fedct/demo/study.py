"""Train, calibrate, report and denoise, with real processes over the real protocol."""

import logging
import shutil
import socket
import time
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from fedct.comparison.of_study import compare as compare_study
from fedct.config import DEFAULT_PRESET, load_recipe
from fedct.core.methods.registry import DEFAULT_METHOD, method_class
from fedct.core.volume import Hu
from fedct.demo.commands import Commands
from fedct.demo.sites import Site, degraded_series, find_sites, write_phantoms
from fedct.dicom.read_series import find_series
from fedct.errors import InputError
from fedct.federation.roster import invite_site
from fedct.federation.server_status import server_status
from fedct.federation.strategy import DEFAULT_STRATEGY, StrategySettings
from fedct.metrics.scores import DEFAULT_WINDOW_HU
from fedct.progress import Progress, silent
from fedct.settings import parse_settings
from fedct.storage.atomic_write import require_unused, write_file
from fedct.workflows.denoise import denoise
from fedct.workflows.picture import picture

log = logging.getLogger(__name__)

_PHANTOM_ROUNDS = 12  # phantoms are simple, and a first look should be quick
_POLL_S = 0.5


@dataclass(frozen=True)
class SiteResult:
    """Scores on held-out patients, in dB."""

    dose: float | None  # simulated, or for a real pair judged by its noise; None for cone-beam scans
    patients: int
    input_psnr: float
    global_psnr: float
    calibrated_psnr: float
    protocol_matched: bool  # false if the calibration slice came from another protocol than the scored ones
    denoised: Path


@dataclass(frozen=True)
class Demo:
    model: Path
    sites: dict[str, SiteResult]
    picture: Path
    home: Path  # the FEDCT_HOME of the server and the sites
    window_hu: tuple[float, float] = DEFAULT_WINDOW_HU
    comparison: Path | None = None  # the report, if the sites also trained alone


def run_demo(
    data: Path | str | None = None,
    out: Path | str | None = None,
    *,
    method: str | None = None,
    preset: str = DEFAULT_PRESET,
    rounds: int | None = None,
    strategy: str | None = None,
    compare: bool = False,
    progress: Progress = silent,
) -> Demo:
    """Run a study on `data`, which holds one folder per site, or on generated patients.

    With `compare`, each site then trains alone too, and scores the others' models.
    """
    method = method or DEFAULT_METHOD
    load_recipe(method, preset)
    degradation = method_class(method).degradation
    strategy = parse_settings(StrategySettings, {"name": strategy or DEFAULT_STRATEGY}, "The strategy").name
    if rounds is not None and rounds < 1:
        raise InputError(f"rounds is {rounds}, but must be 1 or more.")
    if data is None and preset == DEFAULT_PRESET:
        rounds = rounds or _PHANTOM_ROUNDS
    folder = Path(out or _unused_folder()).absolute()
    require_unused(folder, folder=True)
    if data is not None and folder.resolve().is_relative_to(Path(data).resolve()):
        raise InputError(
            f"{folder} lies inside {data}, where it would count as scans. Choose another with --out."
        )
    sites = [] if data is None else find_sites(Path(data), progress, degradation)

    # MLflow stores absolute paths, so the study runs in its final place, which is cleared if it fails.
    existed = folder.exists()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        sites = sites or find_sites(write_phantoms(folder / "phantoms", progress), progress, degradation)
        with closing(Commands(folder / "home", folder / "logs", at_once=len(sites))) as commands:
            study = {"methods": [method], "preset": preset, "rounds": rounds, "strategy": strategy}
            model = _federate(commands, folder, sites, study, progress)
            demo = _apply(commands, folder, sites, method, model, progress)
            if not compare:
                return demo
            log.info("Each site now trains alone, and consents that the others score its model.")
            words = ("client", "compare", "--share-model", "--wait", 24 * 60, "--site")
            commands.run({f"site-{site.name}": (*words, site.name) for site in sites})
        compare_study(folder / "comparison", home=demo.home)  # the ended server has written all to MLflow
        return replace(demo, comparison=folder / "comparison" / "report.html")
    except BaseException:
        for name in ("phantoms", "home", "logs", "invitations", "sites"):
            shutil.rmtree(folder / name, ignore_errors=True)
        for name in ("study.yaml", "results.png"):
            (folder / name).unlink(missing_ok=True)
        if not existed and not any(folder.iterdir()):
            folder.rmdir()
        raise


def _unused_folder() -> Path:
    paths = (Path("fedct-demo" if number == 1 else f"fedct-demo-{number}") for number in count(1))
    return next(path for path in paths if not path.exists())


def _federate(
    commands: Commands, folder: Path, sites: list[Site], study: dict[str, Any], progress: Progress
) -> Path:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    home, config = folder / "home", folder / "study.yaml"
    write_file(config, yaml.safe_dump(study | {"address": address, "min_sites": len(sites)}).encode())
    for site in sites:
        invite_site(site.name, folder / "invitations" / site.name, address=address, home=home)
        own = {"min_patients": 1} | (
            {"dose_fraction": site.dose_fraction} if site.dose_fraction else {"cbct_seed": site.cbct_seed}
        )
        write_file(folder / "sites" / site.name / "site.yaml", yaml.safe_dump(own).encode())

    log.info(
        "Starting a server on %s and %d sites. Their logs are in %s", address, len(sites), folder / "logs"
    )
    log.info("The demo lowers min_patients to 1, so that scores of a single patient leave each site.")
    commands.start("server", "server", "start", "--config", config)
    clients = [
        commands.start(
            *(f"site-{site.name}", "client", "join", "--site", site.name, "--data", site.data),
            *(
                "--invite",
                folder / "invitations" / site.name,
                "--config",
                folder / "sites" / site.name / "site.yaml",
            ),
        )
        for site in sites
    ]
    while any(client.poll() is None for client in clients):
        time.sleep(_POLL_S)
        commands.check()
        if (status := server_status(home=home))["rounds"]:
            progress("Federated rounds", status["round"], status["rounds"])
    commands.check()
    shutil.rmtree(folder / "invitations")  # they are spent
    return Path(server_status(home=home)["model"])


def _apply(
    commands: Commands, folder: Path, sites: list[Site], method: str, model: Path, progress: Progress
) -> Demo:
    log.info(
        "Calibrating each site on one slice of a patient who trained, and reporting on the held-out ones."
    )
    calibrating, reporting = {}, {}
    for site in sites:
        place = folder / "sites" / site.name / "calibration-scan"
        low, index, normal_index = degraded_series(site.trained, site, place, progress)
        low_option, normal_option = ("--ldct", "--ndct") if site.dose_fraction else ("--cbct", "--ct")
        slices = (low_option, low.paths[index], normal_option, site.trained.normal.paths[normal_index])
        # An alignment to a pair serves its own patient only, and that patient is never scored.
        unpaired = () if site.dose_fraction else ("--unpaired",)
        calibrating[f"site-{site.name}"] = ("calibrate", "--site", site.name, *slices, *unpaired)
        reporting[f"site-{site.name}"] = ("client", "report", "--site", site.name)
    calibrations, reports = commands.run(calibrating).values(), commands.run(reporting).values()

    results: dict[str, SiteResult] = {}
    rows: list[dict[str, Hu]] = []
    for site, calibrated, reported in zip(sites, calibrations, reports, strict=True):
        place, scores = folder / "sites" / site.name, reported["reports"][method]
        low, index, normal_index = degraded_series(site.held_out, site, place / "input", progress)
        calibration = calibrated["calibrations"][0]["calibration"]
        denoise(low, place / "denoised", model=model, calibration=calibration, progress=progress)
        dose_fraction = site.held_out.dose_fraction or site.dose_fraction
        kind = f"at {dose_fraction:.0%} dose" if dose_fraction else "as CBCT"
        rows.append(
            {
                f"{site.name}: held-out patient {kind}": low.read(index),
                "Denoised": find_series(place / "denoised").series[0].read(index),
                "Routine CT": site.held_out.normal.read(normal_index),
            }
        )
        results[site.name] = SiteResult(
            dose=dose_fraction,
            patients=scores["patients"],
            input_psnr=scores["input_psnr"],
            global_psnr=scores["uncalibrated_psnr"],
            calibrated_psnr=scores["calibrated_psnr"],
            protocol_matched=scores["protocol_matched"],
            denoised=place / "denoised",
        )
    write_file(folder / "results.png", picture(rows))
    return Demo(model, results, folder / "results.png", folder / "home")
