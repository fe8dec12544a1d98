"""fedct client: take part in a study as a site."""

import sys
from pathlib import Path
from typing import Any

import click

from fedct.cli.options import cohort_option, epsilon_option, method_option
from fedct.cli.output import PATH, json_option, progress_display, show, table

_site_option = click.option("--site", help="The site's name. Default: the only site on this machine.")
_min_patients_option = click.option(
    "--min-patients", type=int, help="Scores over fewer patients stay at the site. Default: 3. Remembered."
)


@click.group("client")
def command() -> None:
    """Take part in a study as a site."""


@command.command()
@click.option("--site", required=True, help="The site's name, as its invitation has it.")
@click.option("--invite", type=PATH, help="The invitation file. Needed the first time.")
@click.option("--data", type=PATH, help="The folder of CT images. Needed the first time.")
@click.option(
    "--dose", "dose_fraction", type=float, help="The dose to simulate, as a fraction. Default: 0.25."
)
@_min_patients_option
@click.option(
    "--method", "methods", multiple=True, help="A method to take part in; repeatable. Default: all."
)
@click.option(
    "--backbone", "backbones", multiple=True, help="A backbone that the study may name; repeatable."
)
@click.option("--min-steps", type=int, help="No update leaves after fewer training steps. Default: 10.")
@click.option("--address", metavar="HOST:PORT", help="The server's address, in place of the invitation's.")
@click.option("--device", help="auto, cpu, cuda:N, all or cuda:0,cuda:1. Default: auto.")
@click.option(
    "--evaluate-only/--train", default=None, help="Never train, and score the final models on every patient."
)
@epsilon_option
@cohort_option
@click.option("--config", type=PATH, help="A site file (YAML). Options override it.")
@click.option("--check", is_flag=True, help="Test the setup and show what would leave. Sends no update.")
@json_option
def join(
    site: str, invite: Path | None, config: Path | None, check: bool, as_json: bool, **options: Any
) -> None:
    """Train in the study until this site holds its final models. Settings are remembered."""
    from fedct.federation.client import join_study
    from fedct.federation.site_state import SiteState
    from fedct.storage.home import SiteFolder

    given = _given(options)
    if sys.stdin is not None and sys.stdin.isatty():
        state = SiteState(SiteFolder.named(site))
        settings, _ = state.settings(config, given)
        if invite is None and not state.membership.exists():
            invite = _ask("Invitation file from the coordinator")
        if settings.data is None:
            given["data"] = _ask("Folder of this site's CT images")
    if check:
        _check(site, invite, config, given, as_json)
        return
    try:
        with progress_display() as progress:
            models = join_study(site, invite, config, given, progress=progress)
    except KeyboardInterrupt:
        click.echo("\nStopped. The same command goes on from here.", err=True)
        raise SystemExit(1) from None
    cone_beam = {path.stem for path in models} == {"diffuce"}
    slices = "--cbct CBCT.dcm --ct CT.dcm" if cone_beam else "--ldct LOW.dcm --ndct NORMAL.dcm"
    text = f"{site} holds the final models. Next: fedct calibrate --site {site} {slices}"
    show({"site": site, "models": {path.stem: path for path in models}}, text, as_json)


@command.command()
@_site_option
@json_option
def status(site: str | None, as_json: bool) -> None:
    """Show the site's data, models and calibrations, and what has left it."""
    from fedct.federation.site_status import site_status

    result = site_status(site)
    sent, trains = result["sent"], not result["evaluate_only"]
    messages = ", ".join(f"{kind}: {count}" for kind, count in sent["messages"].items())
    rows = [
        ("Site", f"{result['site']} ({'joined now' if result['running'] else 'not running'})"),
        ("Coordinator", result["address"] or "none"),
        ("Data", f"{result['data'] or 'none'} (unpaired scans at {result['dose_fraction']:.0%} dose)"),
        *([("Model", model["path"]) for model in result["models"].values()] or [("Model", "none yet")]),
        *(
            [("Calibration", _describe(entry)) for entry in result["calibrations"]]
            or [("Calibration", "none")]
        ),
        *(("Personalised", path) for path in result["personalised"].values()),
        ("Privacy", _privacy(result)),
        *(
            ("Cohort", _spent(name, cohort))
            for name, cohort in result["cohorts"].items()
            if cohort["ledger"] != result["ledger"]
        ),
        (
            "Allows",
            ", ".join(result["methods"])
            + f"; updates after {result['min_steps']} steps or more" * (trains and not result["privacy"])
            + "; evaluation only" * (not trains),
        ),
        (
            "Shares",
            ", ".join(["updates"] * trains + (["epsilon"] if result["privacy"] else list(result["share"]))),
        ),
        ("Sent", f"{messages or 'nothing'}; {sent['with_scores']} with scores; {sent['bytes'] / 1e6:.1f} MB"),
        ("Log of those", sent["log"]),
        *(("Not yet sent", f"the scores of {name}") for name in result["kept_reports"]),
    ]
    show(result, "\n".join(f"{label:<14}{value}" for label, value in rows), as_json)


@command.command()
@_site_option
@_min_patients_option
@json_option
def report(site: str | None, as_json: bool, **options: Any) -> None:
    """Send the calibrated models' held-out scores to the study."""
    from fedct.federation.report import report_scores

    with progress_display() as progress:
        results = report_scores(site, _given(options), progress=progress)
    groups = ("input", "uncalibrated", "calibrated")
    rows: list[list[object]] = [["method", "patients", *(f"{group} dB" for group in groups), "status"]]
    for method, values in results.items():
        psnr = [f"{values[f'{group}_psnr']:.2f}" for group in groups]
        rows.append([method, values["patients"], *psnr, values["status"]])
    show({"reports": results}, table(rows), as_json)
    if any(values["status"] == "refused" for values in results.values()):
        sys.exit(1)


@command.command()
@_site_option
@method_option
@click.option("--steps", type=int, help="Training steps. Default: 300.")
@click.option("--remove", is_flag=True, help="Go back to the study's own models.")
@json_option
def personalise(site: str | None, method: str | None, steps: int | None, remove: bool, as_json: bool) -> None:
    """Adapt the final models to this site's patients, where that helps. Nothing leaves."""
    from fedct.federation.site_personal import personalise_site, remove_personal
    from fedct.metrics.intervals import Estimate

    if remove:
        removed = remove_personal(site, method=method)
        show(
            {"removed": removed},
            f"Personalisation removed: {', '.join(removed) or 'there was none'}.",
            as_json,
        )
        return
    with progress_display() as progress:
        results = personalise_site(site, method=method, progress=progress, **_given({"steps": steps}))
    lines = []
    for name, result in results.items():
        gain = Estimate(**result["gain_db"])
        outcome = (
            "Kept: calibrate and denoise now use it" if result["model"] else "Not kept: that is no clear gain"
        )
        lines.append(f"{name}: {gain:+.2f} dB on {gain.n} patient(s) that it was not fitted on. {outcome}.")
    show({"methods": results}, "\n".join(lines), as_json)


@command.command()
@_site_option
@method_option
@click.option(
    "--share-model",
    is_flag=True,
    help="Consent that the model trained here alone goes to the coordinator and every site.",
)
@click.option(
    "--wait", type=click.FloatRange(0, 1e5), default=0, metavar="MINUTES", help="For other sites' models."
)
@_min_patients_option
@click.option(
    "-o", "--output", type=PATH, help="A new HTML file for the site's own report, which shows patients."
)
@json_option
def compare(
    site: str | None,
    method: str | None,
    share_model: bool,
    wait: float,
    output: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Train a model alone, score it beside the study's, and send the means."""
    from fedct.cli.compare import described
    from fedct.comparison.at_site import compare_site

    with progress_display() as progress:
        result = compare_site(
            site,
            _given(options),
            method=method,
            share_model=share_model,
            wait_s=60 * wait,
            output=output,
            progress=progress,
        )
    methods = {name: one.as_json() | {"status": result.status[name]} for name, one in result.methods.items()}
    lines = described({name: [one] for name, one in result.methods.items()})
    lines += [
        *(f"The scores of {name}: {status}." for name, status in result.status.items()),
        f"Report: {result.report}",
    ]
    show(
        {"methods": methods, "problems": result.problems, "report": result.report}, "\n".join(lines), as_json
    )
    for problem in result.problems:
        click.echo(f"Error: The model was not offered. {problem}", err=True)
    if result.problems or "refused" in result.status.values():
        sys.exit(1)


@command.command()
@_site_option
@json_option
def withdraw(site: str | None, as_json: bool) -> None:
    """Take back the models that 'compare --share-model' offered."""
    from fedct.comparison.travel import withdraw_models

    withdraw_models(site)
    show({"withdrawn": True}, "The coordinator holds no model of this site's own any more.", as_json)


def _check(site: str, invite: Path | None, config: Path | None, given: dict[str, Any], as_json: bool) -> None:
    from dataclasses import asdict

    from fedct.federation.site_check import check_site

    with progress_display() as progress:
        readiness = check_site(site, invite, config, given, progress=progress)
    lines = [
        f"{name:<14}{check.result:<12}{check.detail}".rstrip() for name, check in readiness.checks.items()
    ]
    lines += ["", "What would leave this site:", *(f"  {line}" for line in readiness.would_leave), ""]
    lines.append("Ready. Run the same command without --check." if readiness.ok else "Not ready: see above.")
    show({"ok": readiness.ok, **asdict(readiness)}, "\n".join(lines), as_json)
    if not readiness.ok:
        sys.exit(1)


def _privacy(status: dict[str, Any]) -> str:
    if status["epsilon"] is None:
        return f"no differential privacy; scores need {status['min_patients']} patient(s) to leave"
    spent = f"epsilon {status['epsilon']:.3g} spent of {status['epsilon_budget']:g}"
    void = (
        f"; NOT covering {count} update(s) sent without it"
        if (count := status["unprotected_updates"])
        else ""
    )
    return f"{spent}, for each {status['unit']} at delta {status['delta']:g}{void}; ledger {status['ledger']}"


def _spent(name: str, cohort: dict[str, Any]) -> str:
    if cohort["epsilon"] is None:
        return f"{name} has spent an unknown epsilon; its ledger {cohort['ledger']} cannot be trusted"
    return f"{name} has spent epsilon {cohort['epsilon']:.3g} at delta {cohort['delta']:g}; ledger {cohort['ledger']}"


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, ())}


def _ask(question: str) -> Path:
    return Path(click.prompt(question, err=True).strip()).expanduser()


def _describe(calibration: dict[str, Any]) -> str:
    notes = [calibration["objective"]]
    notes += [] if calibration["kept"] else ["no better than uncalibrated"]
    notes += [] if calibration["current"] else ["for an earlier model"]
    return f"{calibration['method']} on {calibration['protocol']} ({'; '.join(notes)})"
