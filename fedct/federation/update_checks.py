"""What an update must be like to enter the model.

Its sender is settled before: a reply belongs to the connection that was asked, whose key is on the roster.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median_high, median_low

import torch

from fedct.federation.envelope import Envelope
from fedct.federation.global_model import GlobalModel
from fedct.federation.messages import HeldOutScores, Privacy, Reply
from fedct.federation.spool import SpooledChange
from fedct.federation.strategy import Change
from fedct.federation.weights import layout_digest, unflatten

# Sizes are a change's RMS over the round's summed learning rates. With their settings here, a step of Adam moves a
# tensor by at most 2.35 learning rates and one of Muon by less than 1; rounding can at most double that.
_LARGEST_SIZE = 5.0
_FIRST_USUAL_SIZE = 0.25  # until a stage has had a round
# With at most 40% of the vote, one site then pulls with 0.5 usual norms against the others' 0.6.
_CLIP_RATIO = 1.25
_MOST_SLICES = 10**7


@dataclass(frozen=True)
class CheckedUpdate:
    change: SpooledChange
    size: float
    training_slices: int | None
    scores: HeldOutScores | None
    privacy: Privacy | None

    def usual(self, of_plain: float) -> float:
        """The size to judge it by. A private site cannot know the others', and keeps to that of `within_reach`."""
        return max(of_plain, _FIRST_USUAL_SIZE) if self.privacy else of_plain


class UpdateChecks:
    """For the model's next round, which is the study's round `number`."""

    def __init__(
        self, model: GlobalModel, study: str, number: int, spool: Path, max_epsilon: float | None
    ) -> None:
        self._study, self._number, self._spool = study, number, spool
        self._parameters, self._reach = model.stage.parameters(), model.reach
        self._layout_sha256, self._max_epsilon = layout_digest(self._parameters), max_epsilon

    def accept(self, site: str, reply: Reply, envelope: Envelope) -> CheckedUpdate:
        """Check an update by itself, and spool it. A ValueError says what it held instead."""
        update, values = reply.update, envelope.values
        if update is None or values is None:
            raise ValueError("no update")
        if update.study != self._study:
            raise ValueError("an update for another study")
        if update.round != self._number:
            raise ValueError(f"an update for round {update.round}, expected round {self._number}")
        if update.layout_sha256 != self._layout_sha256:
            raise ValueError("tensors with other names or shapes than the model's")
        if (update.training_slices or 0) > _MOST_SLICES:
            raise ValueError(f"a claim of {update.training_slices} slices, more than a site can hold")
        if self._max_epsilon and not (update.privacy and update.privacy.study_epsilon <= self._max_epsilon):
            raise ValueError(f"an update that is not private to an epsilon of {self._max_epsilon:g}")
        parts = unflatten(values, self._parameters).values()
        norms = [torch.linalg.vector_norm(part, dtype=torch.float64).item() / self._reach for part in parts]
        largest = max(norm / part.numel() ** 0.5 for norm, part in zip(norms, parts, strict=True))
        if largest > _LARGEST_SIZE:
            raise ValueError(
                f"a change whose norm is {largest / _LARGEST_SIZE:.3g} times what training can give"
            )
        size = (sum(norm**2 for norm in norms) / len(values)) ** 0.5
        scores = plain_scores(reply)
        return CheckedUpdate(
            SpooledChange(self._spool / site, values), size, update.training_slices, scores, update.privacy
        )


def plain_scores(reply: Reply) -> HeldOutScores | None:
    if reply.scores and reply.scores.calibrated:
        raise ValueError("calibrated scores where none belong")
    return reply.scores


def usual_size(sizes: list[float], last_round: float | None) -> float:
    """The median. The last round has a vote too, which settles a dispute between two sites."""
    return median_high([*sizes, last_round or _FIRST_USUAL_SIZE])


def plain_sizes(updates: Iterable[CheckedUpdate]) -> list[float]:
    """Private updates have no vote: they are so small that every other would look wrong."""
    return [one.size for one in updates if not one.privacy]


def within_reach(change: torch.Tensor, parameters: Mapping[str, torch.Tensor], reach: float) -> torch.Tensor:
    """For a site whose steps do not follow the study's schedule: its change, scaled down to pass these checks."""
    largest = max(float(part.square().mean().sqrt()) for part in unflatten(change, parameters).values())
    excess = (
        max(largest / (_LARGEST_SIZE / 2), float(change.square().mean().sqrt()) / _FIRST_USUAL_SIZE) / reach
    )
    return change / max(1.0, excess)


def bounded(change: Change, size: float, usual: float) -> Change:
    """The change, scaled down if it is clearly longer than usual. Sound sites differ by less."""
    return _Scaled(change, _CLIP_RATIO * usual / size) if size > _CLIP_RATIO * usual > 0 else change


def shares(claims: Mapping[str, int | None], max_ratio: float, max_share: float) -> dict[str, float]:
    """Each site's slices, up to `max_ratio` times the median and, among three or more, `max_share` of the total.

    A site that withholds its count gets the median.
    """
    usual = median_low([claim for claim in claims.values() if claim] or [1])
    counts = {site: min(claim or usual, max_ratio * usual) for site, claim in claims.items()}
    ordered, most = sorted(counts.values(), reverse=True), math.inf
    for capped in range(1, len(ordered) if len(ordered) > 2 else 0):
        if ordered[capped - 1] <= max_share * sum(min(count, most) for count in ordered):
            break
        most = max_share * sum(ordered[capped:]) / (1 - capped * max_share)
    return {site: min(count, most) for site, count in counts.items()}


@dataclass(frozen=True)
class _Scaled:
    change: Change
    factor: float

    def __getitem__(self, span: slice) -> torch.Tensor:
        return self.factor * self.change[span].float()
