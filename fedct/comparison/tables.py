"""A comparison in words and tables, alike for the terminal, the page and the spreadsheet."""

from collections.abc import Iterator, Mapping, Sequence

from fedct.comparison.results import BASELINES, ROLES, SiteResults, comparable, owners, worst_site
from fedct.federation.messages import Baseline
from fedct.metrics.intervals import Estimate
from fedct.reports.page import Marked, Table, Verdict

_ABSENT = "-"
_WORDS: dict[Verdict | None, str] = {"good": "better", "bad": "worse", None: "undecided"}
_WORST_AGAINST: dict[Baseline, str] = {"alone": "its own model", "input": "its input"}


def findings(sites: Sequence[SiteResults]) -> list[Marked]:
    """The answer, before the figures."""
    lines = []
    gains = [gain for one in sites if (gain := one.gain_db(one.in_use, "alone"))]
    verdicts = [_judged(gain).verdict for gain in gains]
    if len(gains) == 1:
        text = f"Against training alone, joining gave {gains[0]:+.2f} dB (n = {gains[0].n}): {_WORDS[verdicts[0]]}."
    else:
        counts = (
            f"{word} at {verdicts.count(verdict)}" for verdict, word in _WORDS.items() if verdict in verdicts
        )
        text = f"Against training alone at {len(gains)} sites, joining is {', '.join(counts)}."
    if gains:
        lines.append(Marked(text, "bad" if "bad" in verdicts else "good" if "good" in verdicts else None))
    if away := [
        gain for one in sites for model in one.visitors.values() if (gain := one.gain_db(model, "federated"))
    ]:
        won = sum(gain.mean < 0 for gain in away)
        text = f"Away from home, the federated model beat a site's own in {won} of {len(away)} case(s)."
        lines.append(Marked(text, "good" if won == len(away) else None))
    for over, words in _WORST_AGAINST.items():
        if len(sites) > 1 and (worst := worst_site(sites, over)):
            site, gain = worst
            lines.append(Marked(f"Worst site against {words}: {site}, {gain:+.2f} dB (n = {gain.n}).", None))
    return lines


def sites_table(sites: Sequence[SiteResults]) -> Table:
    roles = [role for role in ROLES if role != "personalised" or any(role in one.scores for one in sites)]
    rows: list[list[str | Marked]] = [["site", "patients", *roles, "over input", "over alone"]]
    for one in sites:
        psnrs = [f"{one.scores[role].psnr:.2f}" if role in one.scores else _ABSENT for role in roles]
        gains = [_cell(one.gain_db(one.in_use, over)) for over in BASELINES[:2]]
        rows.append([label(one), str(one.patients or _ABSENT), *psnrs, *gains])
    return Table(rows)


def matrix_table(sites: Sequence[SiteResults]) -> Table | None:
    """None unless a model has travelled."""
    if not any(one.visitors for one in sites):
        return None
    scored = [one for one in sites if one.scores]
    rows: list[list[str | Marked]] = [["own model of", *(f"at {one.site}" for one in scored)]]
    for owner in owners(sites):
        gains = (one.gain_db(one.model_of(owner), "federated") for one in scored)
        rows.append([owner, *(f"{gain:+.2f}" if gain else _ABSENT for gain in gains)])
    return Table(rows)


def sites_caption(sites: Sequence[SiteResults]) -> str:
    usual = comparable(sites)
    if not usual:
        return "No site has sent scores."
    others = [f"{one.site} in {_window(one)}" for one in sites if one.scores and one not in usual]
    return (
        f"PSNR in dB on held-out patients, in {_window(usual[0])}"
        + (f", but {', '.join(others)}, which is neither charted nor ranked" if others else "")
        + ". The last two columns are for the model in use, the last with a score; ± is the 95% interval over patients."
    )


MATRIX_CAPTION = (
    "Each site's own model minus the federated one, in dB. Below zero, the federated model is better."
)


def advice(sites: Sequence[SiteResults]) -> Iterator[str]:
    """How to fill what is missing."""
    if withheld := [one.site for one in sites if not one.scores]:
        yield (
            f"No scores from {', '.join(withheld)}: a site has not fetched the model, is private, or has fewer "
            "held-out patients than its min_patients. 'fedct client compare' still gives it its own report."
        )
    if lacking := [one.site for one in sites if one.trained and one.scores and "alone" not in one.scores]:
        yield f"To fill 'alone', run 'fedct client compare' at {', '.join(lacking)}."
    behind = (
        one for one in sites if (gain := one.gain_db(one.in_use, "alone")) and _judged(gain).verdict == "bad"
    )
    if names := [one.site for one in behind if "personalised" not in one.scores]:
        yield f"'fedct client personalise' may close the gap at {', '.join(names)}."
    if len(sites) > 1 and not any(one.visitors for one in sites):
        yield "For the matrix of own models, sites run 'fedct client compare --share-model --wait MINUTES'."


def label(one: SiteResults) -> str:
    return one.site if one.trained else f"{one.site} (did not train)"


def spreadsheet_rows(methods: Mapping[str, Sequence[SiteResults]]) -> Iterator[list[str | float | None]]:
    """One row for each model at each site."""
    yield [
        *("method", "site", "trained", "patients", "window_low_hu", "window_high_hu", "model", "model_of"),
        *("psnr_db", "ssim", "rmse_hu"),
        *(f"{kind}_{over}_db" for over in BASELINES for kind in ("gain_over", "margin_to")),
    ]
    for method, sites in methods.items():
        for one in sites:
            site = [method, one.site, "yes" if one.trained else "no", one.patients, *(one.window_hu or ())]
            models = [(role, one.site * (role == "alone"), model) for role, model in one.scores.items()]
            for role, owner, model in models + [("alone", *entry) for entry in one.visitors.items()]:
                gains = (one.gain_db(model, over) for over in BASELINES)
                pairs = ((gain.mean, gain.margin) if gain else (None, None) for gain in gains)
                yield [
                    *site,
                    role,
                    owner,
                    model.psnr,
                    model.ssim,
                    model.rmse,
                    *(n for two in pairs for n in two),
                ]


def _window(one: SiteResults) -> str:
    return "[{:g}, {:g}] HU".format(*one.window_hu or ())


def _judged(gain: Estimate) -> Marked:
    """Coloured only where the interval leaves no doubt of the sign."""
    sure = gain.margin is not None and abs(gain.mean) > gain.margin
    return Marked(f"{gain:+.2f}", ("good" if gain.mean > 0 else "bad") if sure else None)


def _cell(gain: Estimate | None) -> Marked | str:
    return _judged(gain) if gain else _ABSENT
