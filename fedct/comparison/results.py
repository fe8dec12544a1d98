"""What is known of each site's models, and what follows from it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, get_args

from fedct.federation.messages import Baseline, Compared, Role
from fedct.metrics.intervals import Estimate

ROLES: tuple[Role, ...] = get_args(Role)
BASELINES: tuple[Baseline, ...] = get_args(Baseline)


@dataclass(frozen=True)
class SiteResults:
    """All scores are over the same held-out patients. A site that withholds them has none."""

    site: str
    trained: bool
    patients: int = 0
    window_hu: tuple[float, float] | None = None
    scores: Mapping[Role, Compared] = field(default_factory=dict)
    visitors: Mapping[str, Compared] = field(default_factory=dict)  # other sites' own models

    @property
    def in_use(self) -> Compared | None:
        """What `fedct denoise` applies there."""
        return next((self.scores[role] for role in reversed(ROLES[2:]) if role in self.scores), None)

    def model_of(self, site: str) -> Compared | None:
        return self.scores.get("alone") if site == self.site else self.visitors.get(site)

    def gain_db(self, model: Compared | None, over: Baseline) -> Estimate | None:
        if model is None or over not in self.scores:
            return None
        return Estimate(model.psnr - self.scores[over].psnr, self.patients, model.margins_db.get(over))

    def as_json(self) -> dict[str, Any]:
        def described(model: Compared) -> dict[str, Any]:
            gains = {
                over: self.gain_db(model, over) for over in BASELINES if self.scores.get(over) is not model
            }
            known = {over: asdict(gain) for over, gain in gains.items() if gain}
            return model.model_dump(exclude={"margins_db"}) | {"gain_db": known}

        return {
            "trained": self.trained,
            "patients": self.patients or None,
            "window_hu": self.window_hu,
            "models": {role: described(model) for role, model in self.scores.items()},
            "models_of_others": {site: described(model) for site, model in self.visitors.items()},
        }


def comparable(sites: Sequence[SiteResults]) -> list[SiteResults]:
    """Those scored in the commonest window. A decibel in another window is another quantity."""
    windows = Counter(one.window_hu for one in sites if one.scores)
    return [one for one in sites if one.scores and one.window_hu == windows.most_common(1)[0][0]]


def worst_site(sites: Sequence[SiteResults], over: Baseline) -> tuple[str, Estimate] | None:
    """Where the model in use gains least over the baseline."""
    gains = [(one.site, gain) for one in comparable(sites) if (gain := one.gain_db(one.in_use, over))]
    return min(gains, key=lambda entry: entry[1].mean, default=None)


def owners(sites: Sequence[SiteResults]) -> list[str]:
    """The sites whose own model has been scored anywhere."""
    at_home = {one.site for one in sites if "alone" in one.scores}
    return sorted(at_home.union(*(one.visitors for one in sites)))
