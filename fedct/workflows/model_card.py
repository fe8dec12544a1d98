"""A model's card, in Markdown: how it was trained, its privacy, its scores and its limits."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors
from pydantic import BaseModel

from fedct.core.methods.registry import method_class
from fedct.core.protocol import Degradation
from fedct.errors import InputError

INTENDED_USE = "For research only. Not a medical device, and not for diagnosis or treatment planning."
TASKS: dict[Degradation, str] = {"low_dose": "Low-dose CT denoising", "cone_beam": "Cone-beam CT enhancement"}
_LONGEST_LITERAL = 200


class Means(BaseModel):
    psnr: float
    ssim: float
    rmse: float


class Scored(BaseModel):
    """Over held-out patients, as `fedct train` and the sites give them."""

    patients: int
    window_hu: tuple[float, float]
    input: Means
    restored: Means
    calibrated: Means | None = None


@dataclass(frozen=True)
class Evidence:
    """What a machine knows of a model, beyond its file."""

    sites: tuple[str, ...] = ()  # those that trained it
    scores: tuple[tuple[str, Scored], ...] = ()  # each with its site


class _Spent(BaseModel):
    epsilon: float
    delta: float
    unit: str


class _Training(BaseModel):
    steps: int | None = None
    other_dose_share: float = 0


class _Provenance(BaseModel):
    """All that a card takes from it. The rest is dropped, since it could hold anything."""

    preset: str | None = None
    imported: bool = False
    public: bool = False
    study: str | None = None
    sites: int | None = None
    rounds: int | None = None
    strategy: dict[str, Any] = {}
    training: _Training = _Training()
    training_patients: int | None = None
    dose_fraction: float | None = None
    alone_at: str | None = None
    personalised: dict[str, Any] | None = None
    initial_model: str | None = None
    privacy: list[_Spent] | _Spent = []
    scores: Scored | None = None
    credits: list[str] = []


class ModelFacts(BaseModel):
    id: str
    method: str
    settings: dict[str, Any]
    provenance: _Provenance

    @classmethod
    def read(cls, path: Path) -> Self:
        """From the header alone. Building the model would disturb another thread's seeded weights."""
        if not path.is_file():
            raise InputError(f"There is no model file {path}. Check the path.")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                return cls.model_validate(json.loads((file.metadata() or {})["fedct"]))
        except safetensors.SafetensorError, ValueError, KeyError, RecursionError:
            raise InputError(
                f"{path} does not say how it was trained, as a fedct model does. See 'fedct model info'."
            ) from None


def model_card(facts: ModelFacts, evidence: Evidence) -> str:
    method = method_class(facts.method)
    sections = {
        "Limits": [f"- {line}" for line in _limits(facts, method.degradation)],
        "Training": [f"- {line}" for line in _training(facts, evidence)],
        "Privacy": list(_privacy(facts.provenance)),
        "Held-out scores": list(_scores(facts.provenance, evidence)),
    }
    parts = [
        f"# {TASKS[method.degradation]} with {method.name}",
        f"Model {literal(facts.id)}. {INTENDED_USE}",
    ]
    parts += [f"## {heading}\n\n" + "\n".join(lines) for heading, lines in sections.items()]
    return "\n\n".join(parts) + "\n"


def literal(text: str) -> str:
    """A code span on one line, within which Markdown makes no link, tag or table cell."""
    plain = "".join(c if c.isprintable() and c not in "`|" else " " for c in text[:_LONGEST_LITERAL])
    return f"`{plain.strip() or '?'}`"


def _limits(facts: ModelFacts, degradation: Degradation) -> Iterator[str]:
    known = facts.provenance
    if degradation == "cone_beam":
        yield "It is made for cone-beam scans. On a CT, it can shift the HU."
    elif known.dose_fraction is None:
        yield f"The doses that it trained on are not recorded{': each site chose its own' * bool(known.study)}."
    else:
        varied = ", and at doses from half of that to the full one" * (known.training.other_dose_share > 0)
        yield (
            f"It trained on scans simulated at {100 * known.dose_fraction:g}% of their dose{varied}. "
            "Any measured low-dose scans kept their own dose, which is not recorded."
        )
    yield "Other doses, scanners, kernels and anatomy may fare worse. Check it on your own scans."
    yield "It can remove or invent detail, and PSNR says little about small lesions."
    yield "Weights can reveal the scans that they learnt from. Treat them as sensitive data."


def _training(facts: ModelFacts, evidence: Evidence) -> Iterator[str]:
    known = facts.provenance
    if known.imported:
        yield "Imported from a checkpoint. fedct does not know its sites, rounds or data."
    elif known.public:
        yield "Sites and rounds: none. It trained on generated patients."
    elif known.study:
        names = f" ({', '.join(map(literal, evidence.sites))})" if evidence.sites else ""
        yield f"Study: {literal(known.study)}, by the strategy {literal(str(known.strategy.get('name', '')))}."
        yield f"Sites: {known.sites}{names}.{' No site trained it, so it is as it began.' * (known.sites == 0)}"
        yield f"Rounds: {known.rounds}."
    elif known.training.steps or known.alone_at:
        yield "Sites: 1, which trained alone, without rounds."
        if known.training_patients:
            yield f"Patients: {known.training_patients}, in {known.training.steps} steps."
    else:
        yield "Its sites, rounds and data are not recorded."
    if known.preset:
        yield f"Preset: {literal(known.preset)}."
    if known.personalised is not None:
        yield f"One site then personalised that model, {literal(str(known.initial_model))}, on its own patients."
    elif known.initial_model:
        yield f"It began as model {literal(known.initial_model)}, whose training this card does not cover."
    yield from (f"Data: {literal(credit)}." for credit in known.credits)
    if facts.settings.get("backbone"):  # its name may be a path
        yield "It builds on a pretrained backbone, whose own licence and data apply too."


def _privacy(known: _Provenance) -> Iterator[str]:
    spent = known.privacy if isinstance(known.privacy, list) else [known.privacy]
    if not spent:
        yield "None: no differential privacy is recorded, so assume no guarantee for any patient."
        return
    sites = max(known.sites or 1, len(spent))
    others = " The others' patients have no guarantee." * (len(spent) < sites)
    yield f"Sites that trained with differential privacy throughout: {len(spent)} of {sites}.{others}\n"
    for one in spent:
        yield f"- Epsilon {one.epsilon:g} at delta {one.delta:g}, for the unit {literal(one.unit)}."
    yield "\nEach epsilon is all that its site had spent by then. It covers no score, and no model that this began as."


def _scores(known: _Provenance, evidence: Evidence) -> Iterator[str]:
    rows = [(literal(site), scored) for site, scored in evidence.scores]
    rows += [("its own", known.scores)] if known.scores else []
    if not rows:
        yield "None. The machine that wrote this card holds no shared scores of this model."
        return
    yield (
        "Means over held-out patients (n), at the model's default steps. "
        '"Calibrated" is with the site\'s own calibration and any personalisation, which this model lacks.\n'
    )
    yield "| Site | n | Window, HU | Image | PSNR, dB | SSIM | RMSE, HU |"
    yield "|---|---|---|---|---|---|---|"
    # A site's report repeats its input and model, unless it covers other patients.
    yield from dict.fromkeys(line for site, scored in rows for line in _score_rows(site, scored))


def _score_rows(site: str, scored: Scored) -> Iterator[str]:
    where = f"{site} | {scored.patients} | {scored.window_hu[0]:g} to {scored.window_hu[1]:g}"
    images = {"Input": scored.input, "Model": scored.restored, "Calibrated": scored.calibrated}
    for image, means in images.items():
        if means:
            yield f"| {where} | {image} | {means.psnr:.2f} | {means.ssim:.4f} | {means.rmse:.1f} |"
