"""Where a study stands, read from its files. It loads neither torch nor Flower, so it can be polled."""

import time
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import urlsplit

from fedct.federation.records import is_locked
from fedct.federation.roster import RosterFile
from fedct.federation.server_folder import ServerFolder, StudyFolder
from fedct.federation.study import Activity, Event, Study, figures
from fedct.tracking import store_uri

_TIMED_ROUNDS = 5


def server_status(*, home: Path | None = None) -> dict[str, Any]:
    """What `fedct server status --json` prints. docs/federation.md lists the keys."""
    server = ServerFolder.under(home)
    roster, folder = RosterFile(server).read(), server.current_study()
    study = Study.read(folder.definition) if folder else None
    running = is_locked(server.path)
    activity = Activity.read(server.activity) if running and server.activity.exists() else None
    # The models are looked at first: once they are there, the history holds all their rounds.
    models = _models(folder) if folder else {}
    events = Event.read_journal(folder.history) if folder else []
    rounds = [event for event in events if event.kind == "round"]
    open_round = activity if activity and activity.round == len(rounds) + 1 else None

    sites: dict[str, dict[str, Any]] = {}
    for name, member in roster.sites.items():
        presence = "online" if activity and name in activity.online else "offline"
        state = presence if member.state == "enrolled" else member.state
        sites[name] = {
            "state": state,
            "awaited": bool(open_round and name in open_round.awaited),
            "rounds": 0,
        }
        sites[name] |= {
            "final": [],
            "fault": None,
            "faults": [],
            "capped": False,
            "privacy": None,
            "scores": {},
        }
    for event in events:
        for name in sites.keys() & event.sites:
            _note(sites[name], event, name)
    last_rounds = {name: number for number, event in enumerate(rounds, 1) for name in event.sites}
    for number, faults in enumerate(
        [*(event.faults for event in rounds), open_round.faults if open_round else {}], 1
    ):
        for name in sites.keys() & faults.keys():
            sites[name]["faults"].append({"round": number, "reason": faults[name]})
            if last_rounds.get(name, 0) < number:
                sites[name]["fault"] = faults[name]

    complete = study is not None and len(models) == len(study.plan.methods)
    deadline_s = open_round.deadline_s if open_round else None
    remaining_s = None
    if study and rounds:
        remaining_s = (study.plan.rounds - len(rounds)) * median(
            one.duration_s for one in rounds[-_TIMED_ROUNDS:]
        )
    return {
        "state": "complete" if complete else "training" if activity and activity.training else "waiting",
        "running": running,
        "round": len(rounds),
        "rounds": study.plan.rounds if study else None,
        "remaining_s": remaining_s,
        "deadline_in_s": deadline_s and max(0.0, deadline_s - time.time()),
        "sites": sites,
        "model": next(iter(models.values()), None),
        "models": models,
        "address": roster.address,
        "study": str(folder.path) if folder else None,
        "earlier_models": {earlier.path.name: _models(earlier) for earlier in server.studies()[:-1]},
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


def _models(folder: StudyFolder) -> dict[str, str]:
    methods = Study.read(folder.definition).plan.methods
    return {name: str(folder.model(name)) for name in methods if folder.model(name).exists()}


def _note(site: dict[str, Any], event: Event, name: str) -> None:
    if event.kind == "round":
        site.update(rounds=site["rounds"] + 1, capped=name in event.capped)
    elif event.kind == "final" and event.method not in site["final"]:
        site["final"].append(event.method)
    if event.kind == "round":  # one round in the clear voids what the others promise
        spent, so_far = event.privacy.get(name), site["privacy"] or site["rounds"] == 1
        site["privacy"] = spent.model_dump() if spent and so_far else None
    if scores := event.scores.get(name):
        latest = site["scores"].setdefault(event.method, {})
        latest.update(figures(scores), step=event.step, window_hu=list(scores.window_hu))
