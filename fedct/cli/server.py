"""fedct server: coordinate a study."""

from pathlib import Path
from typing import Any

import click

from fedct.cli.options import model_path
from fedct.cli.output import PATH, json_option, show, table

_SHOWN_FAULTS = 5  # for each site


@click.group("server")
def command() -> None:
    """Coordinate a study."""


@command.command()
@click.option("--config", type=PATH, help="A study file (YAML). Options override it.")
@click.option(
    "--method", "methods", multiple=True, help="A method to train; repeatable. Default: corediff and diffuce."
)
@click.option("--preset", help="paper, compact (the default) or tiny.")
@click.option("--rounds", type=int, help="Rounds of each method. Default: the preset's.")
@click.option("--strategy", help="median, fedavg, fedprox or nesterov. Default: median.")
@click.option("--max-epsilon", type=float, help="Demand privacy of every site, with at most this epsilon.")
@click.option(
    "--min-sites", type=int, help="Sites that a round needs. Default: 1, after a wait for all invited."
)
@click.option(
    "--address", metavar="HOST:PORT", help="Where sites reach this server. Default: 127.0.0.1:8470."
)
@click.option(
    "--init",
    type=model_path,
    metavar="PATH",
    multiple=True,
    help="A model to start from; repeatable, once for each method.",
)
@click.option("--tracking-uri", help="An MLflow server or database. Default: an SQLite file.")
@click.option(
    "--new",
    is_flag=True,
    help="Begin another study, from the default settings. The current one's files are kept.",
)
@click.option("--exit-when-done", is_flag=True, help="Stop once the sites hold the final models.")
def start(config: Path | None, new: bool, exit_when_done: bool, **options: Any) -> None:
    """Begin a study, or resume it. Settings are remembered."""
    from fedct.federation.server import run_server
    from fedct.federation.server_status import server_status

    given = {name: value for name, value in options.items() if value not in (None, ())}
    try:
        run_server(config, given, new=new, exit_when_done=exit_when_done)
    except KeyboardInterrupt:
        click.echo("\nStopped. 'fedct server start' goes on from here.", err=True)
        if server_status()["state"] != "complete":
            raise SystemExit(1) from None


@command.command()
@click.argument("site")
@click.option("-o", "--output", type=PATH, required=True, help="The invitation file to write.")
@click.option(
    "--address", metavar="HOST:PORT", help="Where the site reaches the server. Default: the server's."
)
@click.option("--days", type=float, default=7, show_default=True, help="How long the invitation lasts.")
@json_option
def invite(site: str, output: Path, address: str | None, days: float, as_json: bool) -> None:
    """Write a one-time invitation for SITE, before or during a study."""
    import shlex

    from fedct.federation.address import Address
    from fedct.federation.roster import invite_site

    invitation = invite_site(site, output, address=address, days=days)
    at_site = str(output) if Address.parse(invitation.address).is_loopback else output.name
    text = (
        f"Wrote {output}, which lets {site} enrol once at {invitation.address}, "
        f"until {invitation.expires:%Y-%m-%d %H:%M} UTC.\nSend it like a password. The site runs:\n"
        f"  fedct client join --site {site} --invite {shlex.quote(at_site)} --data DIR"
    )
    expires = invitation.expires.isoformat()
    show({"site": site, "path": output, "address": invitation.address, "expires": expires}, text, as_json)


@command.command()
@click.argument("site")
@json_option
def revoke(site: str, as_json: bool) -> None:
    """Withdraw SITE's key and invitation, at once."""
    from fedct.federation.roster import revoke_site

    revoke_site(site)
    show({"site": site, "state": "revoked"}, f"{site} is revoked. A new invitation lets it back in.", as_json)


@command.command()
@json_option
def status(as_json: bool) -> None:
    """Show the rounds, the sites, their latest scores and the time left."""
    from fedct.federation.server_status import server_status

    result = server_status()
    server = f"running on {result['address']}" if result["running"] else "not running"
    if result["study"] is None:
        lines = ["There is no study yet. Begin one with 'fedct server start'."]
    else:
        lines = [
            f"{result['state'].capitalize()}: round {result['round']} of {result['rounds']}; server {server}."
        ]
    if result["remaining_s"]:
        lines.append(f"About {_duration(result['remaining_s'])} left, at the pace of the last rounds.")
    if awaited := [name for name, site in result["sites"].items() if site["awaited"]]:
        left_s = result["deadline_in_s"]
        deadline = f"is in {_duration(left_s)}" if left_s else "has passed, but it lacks a quorum"
        lines.append(f"The open round awaits {', '.join(awaited)}. Its deadline {deadline}.")
    for number, models in result["earlier_models"].items():
        lines += [f"Study {number} left a {method}: {path}" for method, path in models.items()]
    lines += [f"Final {method}: {path}" for method, path in result["models"].items()]
    if result["sites"]:
        lines += ["", _site_table(result["sites"])]
    for name, site in result["sites"].items():
        lines += [f"Round {one['round']}: {name} {one['reason']}." for one in site["faults"][-_SHOWN_FAULTS:]]
        if (more := len(site["faults"]) - _SHOWN_FAULTS) > 0:
            lines.append(f"{name} was left out of {more} earlier round(s) too. --json lists them.")
        if spent := site["privacy"]:
            lines.append(
                f"{name} has spent epsilon {spent['study_epsilon']:.3g} here and {spent['epsilon']:.3g} in all, "
                f"for each {spent['unit']} at delta {spent['delta']:g}."
            )
        if site["capped"]:
            lines.append(f"{name} has more slices than one site may count for (max_share, max_share_ratio).")
    show(result, "\n".join(lines), as_json)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _site_table(sites: dict[str, Any]) -> str:
    from fedct.tracking import HEADLINE, headline

    rows: list[list[object]] = [["site", "state", "rounds", "method", *HEADLINE]]
    for name, site in sites.items():
        for method, scores in (site["scores"] or {"-": {}}).items():
            rows.append([name, site["state"], site["rounds"], method, *headline(scores)])
    return table(rows)
