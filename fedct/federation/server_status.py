"""Where a study stands, read from its files. It loads neither torch nor Flower, so it can be polled."""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fedct.federation.records import is_locked
from fedct.federation.roster import RosterFile
from fedct.federation.server_folder import ServerFolder
from fedct.federation.study import Activity, Event, Study, figures
from fedct.tracking import store_uri


def server_status(*, home: Path | None = None) -> dict[str, Any]:
    """What `fedct server status --json` prints. docs/federation.md lists the keys."""
    server = ServerFolder.under(home)
    roster, folder = RosterFile(server).read(), server.current_study()
    study = Study.read(folder.definition) if folder else None
    running = is_locked(server.path)
    activity = Activity.read(server.activity) if running and server.activity.exists() else None
    methods = study.plan.methods if study else {}
    # The models are looked at first: once they are there, the history holds all their rounds.
    models = {name: str(folder.model(name)) for name in methods if folder and folder.model(name).exists()}
    events = Event.read_journal(folder.history) if folder else []

    sites: dict[str, dict[str, Any]] = {}
    for name, member in roster.sites.items():
        presence = "online" if activity and name in activity.online else "offline"
        state = presence if member.state == "enrolled" else member.state
        sites[name] = {"state": state, "rounds": 0, "final": [], "fault": None, "scores": {}}
    for event in events:
        for name in sites.keys() & event.faults.keys():
            sites[name]["fault"] = event.faults[name]
        for name in sites.keys() & event.sites:
            _note(sites[name], event, name)

    complete = bool(methods) and len(models) == len(methods)
    return {
        "state": "complete" if complete else "training" if activity and activity.training else "waiting",
        "running": running,
        "round": sum(event.kind == "round" for event in events),
        "rounds": study.plan.rounds if study else None,
        "sites": sites,
        "model": next(iter(models.values()), None),
        "models": models,
        "address": roster.address,
        "study": str(folder.path) if folder else None,
        "tracking_uri": tracking_location(home=home),
    }


def tracking_location(*, home: Path | None = None) -> str:
    """The current study's tracking URI, without any credentials or options in it."""
    server = ServerFolder.under(home)
    folder = server.current_study()
    if not (uri := folder and Study.read(folder.definition).given.get("tracking_uri")):
        return store_uri(server.tracking_store)
    parts = urlsplit(uri)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _note(site: dict[str, Any], event: Event, name: str) -> None:
    if event.kind == "round":
        site.update(rounds=site["rounds"] + 1, fault=None)
    elif event.kind == "final" and event.method not in site["final"]:
        site["final"].append(event.method)
    if scores := event.scores.get(name):
        latest = site["scores"].setdefault(event.method, {})
        latest.update(figures(scores), step=event.step, window_hu=list(scores.window_hu))
