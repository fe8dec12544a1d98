"""Try everything that joining needs, without enrolling, training or sending an update."""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from fedct.config import Recipe, build_method
from fedct.core.hardware import CPU, choose_device
from fedct.core.methods.registry import method_class
from fedct.core.protocol import Degradation
from fedct.errors import FedctError, InputError
from fedct.federation.connection_faults import ClockError, DistrustError, RefusedError, UnreachableError
from fedct.federation.messages import Greeting
from fedct.federation.site_enrolment import Applicant, unused_invitation
from fedct.federation.site_policy import Shared
from fedct.federation.site_privacy import StudyPrivacy, require_ledgers
from fedct.federation.site_state import SiteSettings, SiteState
from fedct.progress import Progress, silent
from fedct.storage.home import SiteFolder
from fedct.workflows.privacy_budget import Budget
from fedct.workflows.site_data import SiteData

# One greeting passes these in turn, so the kind of its error tells how far it came.
_STEPS_OF_A_GREETING: dict[str, tuple[type[FedctError], str]] = {
    "reachability": (UnreachableError, "{address} answers."),
    "certificate": (
        DistrustError,
        "It names this host, is in date, and is signed by the invitation's authority.",
    ),
    "membership": (RefusedError, "The coordinator runs the same protocol, and accepts this site's {proof}."),
    "clock": (ClockError, "It agrees with the coordinator's."),
}
_SCORES: dict[Shared, str] = {
    "round_scores": "Each round",
    "final_scores": "At the end",
    "calibrated_scores": "On 'fedct client report'",
    "comparison_scores": "On 'fedct client compare', for each model and with intervals",
}


@dataclass(frozen=True)
class Check:
    result: Literal["ok", "failed", "not tested"]
    detail: str = ""


@dataclass(frozen=True)
class Readiness:
    checks: dict[str, Check]
    would_leave: list[str]

    @property
    def ok(self) -> bool:
        return all(check.result == "ok" for check in self.checks.values())


def check_site(
    site: str,
    invite: Path | None = None,
    config: Path | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    home: Path | None = None,
    progress: Progress = silent,
) -> Readiness:
    """Takes the arguments of `join_study`. It sends one greeting, and remembers no setting."""
    state = SiteState(SiteFolder.named(site, home))
    invitation = unused_invitation(state, invite)
    settings, _ = state.settings(config, options, invited=invitation is not None)
    settings.data_folder(site)
    checks = dict.fromkeys([*_STEPS_OF_A_GREETING, "study", "device", "data"], Check("not tested"))
    recipes: list[Recipe] = []
    updates: dict[str, str] = {}
    sites_data: dict[Degradation, tuple[int, int]] = {}  # training slices and held-out patients
    device = CPU

    def run(name: str, test: Callable[[], str]) -> None:
        try:
            checks[name] = Check("ok", test())
        except (FedctError, OSError) as error:
            checks[name] = Check("failed", str(error))

    def study() -> str:
        recipes.extend(settings.accepted(welcome.recipes))
        settings.privacy_for(welcome.max_epsilon)
        require_ledgers(state, settings)
        for recipe in recipes:
            stages = "; ".join(map(str, build_method(recipe.method, recipe.model).stages()))
            how = (
                "with differential privacy"
                if settings.privacy
                else f"after {recipe.training.round_steps} steps"
            )
            updates[recipe.method] = f"{how}, the change to one stage: {stages}"
        return f"This site's settings allow its {' and '.join(updates)}."

    def hardware() -> str:
        nonlocal device
        device = _working_device(settings.device)
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            return f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB."
        return f"The CPU, with {torch.get_num_threads()} thread(s)."

    def data() -> str:
        lines = []
        methods = [recipe.method for recipe in recipes] or settings.methods[:1]
        for kind in dict.fromkeys(method_class(name).degradation for name in methods):
            loaded = _read_data(state, settings, kind, device, progress)
            settings.require_cohort(loaded.training_patients)
            slices, held_out = sites_data[kind] = (
                loaded.training_slices,
                loaded.held_out_patients,
            )
            lines.append(
                f"For {kind.replace('_', '-')} CT, {loaded.training_patients} patient(s) train with {slices} "
                f"slices, and {held_out} are held out."
            )
        if settings.privacy and not settings.evaluate_only:
            Budget(state.folder, settings.privacy).require_hope(loaded.training_patients)
            if checks["study"].result == "ok" and (privacy := settings.privacy_for(welcome.max_epsilon)):
                lines.append(StudyPrivacy(state, settings, privacy, welcome).describe(loaded.training))
        return " ".join(lines)

    applicant = Applicant.of(state, settings, invitation) if invitation else None
    address = (applicant.endpoint if applicant else state.endpoint(settings)).address
    failure: FedctError | None = None
    try:
        welcome = applicant.greet() if applicant else state.endpoint(settings).greet(Greeting(site=site))
    except FedctError as error:
        failure = error
    checks |= _greeting_checks(failure, address, "invitation" if applicant else "key")
    if failure is None:
        run("study", study)
    run("device", hardware)
    run("data", data)
    return Readiness(checks, _would_leave(site, settings, updates, sites_data))


def _greeting_checks(failure: FedctError | None, address: str, proof: str) -> dict[str, Check]:
    failed = [name for name, (kind, _) in _STEPS_OF_A_GREETING.items() if isinstance(failure, kind)]
    checks: dict[str, Check] = {}
    for name, (_, passed) in _STEPS_OF_A_GREETING.items():
        if failure and name == (failed or ["reachability"])[-1]:
            if isinstance(failure, ClockError):
                del checks["membership"]  # a clock that is days out fails before the site is asked who it is
            return checks | {name: Check("failed", str(failure))}
        checks[name] = Check("ok", passed.format(address=address, proof=proof))
    return checks


def _working_device(name: str) -> torch.device:
    device = choose_device(name)
    try:
        image = torch.ones(1, 1, 8, 8, device=device, requires_grad=True)
        torch.conv2d(image, image[..., :3, :3]).sum().backward()
    except RuntimeError as error:
        raise InputError(
            f"{device} cannot train ({error}). Check its driver, or set device to cpu."
        ) from None
    return device


def _read_data(
    state: SiteState,
    settings: SiteSettings,
    kind: Degradation,
    device: torch.device,
    progress: Progress,
) -> SiteData:
    """With a copy of the split, so that nobody counts as having trained."""
    with tempfile.TemporaryDirectory() as drafts:
        split = Path(drafts) / state.folder.split.name
        if state.folder.split.exists():
            shutil.copyfile(state.folder.split, split)
        return state.data(settings, kind, device, progress, split_file=split)


def _would_leave(
    site: str, settings: SiteSettings, updates: Mapping[str, str], data: Mapping[Degradation, tuple[int, int]]
) -> list[str]:
    lines = [
        f"On connecting: the name {site}, a public key, its methods, and whether it trains and is private; "
        "once, its token."
    ]
    if not settings.evaluate_only:
        lines += _of_training(settings, updates, data)
    patients = max((held_out for _, held_out in data.values()), default=settings.min_patients)
    for kind, when in _SCORES.items():
        if kind == "round_scores" and settings.evaluate_only:
            continue
        reason = settings.withholds(kind, patients)
        shared = "mean PSNR, SSIM and RMSE over the held-out patients, their number and the HU window."
        lines.append(f"{when}: {f'no scores, because {reason}' if reason else shared}")
    return [
        *lines,
        "On an error: one of five fixed codes.",
        "Never: an image, a DICOM tag, a path or an error's text.",
    ]


def _of_training(
    settings: SiteSettings, updates: Mapping[str, str], data: Mapping[Degradation, tuple[int, int]]
) -> list[str]:
    lines = [f"Each round of {method}: {what}." for method, what in updates.items()]
    if not updates:
        lines.append("Each round: the change to the model's weights.")
    if settings.privacy:
        lines.append(
            "Each round: the epsilon spent, delta, and the setting privacy.weight. No count from the data."
        )
    elif "slice_count" in settings.share:
        counts = " or ".join(dict.fromkeys(str(slices) for slices, _ in data.values()))
        lines.append(f"Each round: the number of training slices{f', {counts}' if counts else ''}.")
    return [
        *lines,
        "Only on 'fedct client compare --share-model': the weights of a model trained here alone.",
    ]
