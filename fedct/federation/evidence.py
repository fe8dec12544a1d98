"""The sites and scores of a model, for its card. Scores that a site withheld are never among them."""

from fedct.federation.messages import Report
from fedct.federation.server_folder import ServerFolder, StudyFolder
from fedct.federation.site_state import SiteState
from fedct.federation.study import Event, Study
from fedct.storage.home import SiteFolder, site_names
from fedct.storage.model_file import stated_id
from fedct.workflows.model_card import Evidence, ModelFacts, Scored


def study_evidence(folder: StudyFolder, method: str) -> Evidence:
    """Each site's latest scores of the final model. A report may cover fewer patients, so it stands apart."""
    events = [event for event in Event.read_journal(folder.history) if event.method == method]
    latest = {
        (site, event.kind == "calibrated"): Scored.model_validate(scores.model_dump())
        for event in events
        if event.kind in ("final", "calibrated")
        for site, scores in event.scores.items()
    }
    sites = {site for event in events if event.kind == "round" for site in event.sites}
    return Evidence(tuple(sorted(sites)), tuple((key[0], latest[key]) for key in sorted(latest)))


def machine_evidence(facts: ModelFacts) -> Evidence:
    """From the study that made the model, or else from the reports that this machine's sites sent of it."""
    for folder in ServerFolder.under().studies():
        if Study.read(folder.definition).id == facts.provenance.study:
            path = folder.model(facts.method)
            if path.exists() and stated_id(path) == facts.id:
                return study_evidence(folder, facts.method)
    latest = {
        site: Scored.model_validate(report.scores.model_dump())
        for site in site_names()
        for departure in SiteState(SiteFolder.named(site)).sent.read()
        if departure.kind == "report" and (report := Report(**departure.fields)).model_id == facts.id
    }
    return Evidence(scores=tuple(latest.items()))
