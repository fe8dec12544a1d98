"""What a site keeps about its part in a study: its settings and its key."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fedct.core.protocol import Degradation
from fedct.errors import InputError
from fedct.federation.address import Address
from fedct.federation.certificates import load_key
from fedct.federation.fleet_connection import Endpoint
from fedct.federation.records import Record, Version
from fedct.federation.sent_log import SentLog
from fedct.federation.site_policy import SitePolicy
from fedct.presence import is_present
from fedct.privacy.settings import in_section
from fedct.progress import Progress
from fedct.settings import parse_settings, read_settings
from fedct.storage.home import SiteFolder
from fedct.storage.model_file import Model, load_model
from fedct.workflows.site_data import DataSettings, SiteData, load_site_data


@dataclass(frozen=True)
class SiteSettings(SitePolicy, DataSettings):
    """docs/federation.md explains each. The coordinator can change none of them."""

    data: Path | None = None
    device: str = "auto"
    address: str | None = None  # in place of the invitation's

    def __post_init__(self) -> None:
        SitePolicy.__post_init__(self)
        DataSettings.__post_init__(self)
        if self.address is not None:
            Address.parse(self.address)

    def data_folder(self, site: str) -> Path:
        if self.data is None:
            raise InputError(f"{site} has no data yet. Name its folder of CT images with --data.")
        return self.data


class Membership(Record):
    """One file, so that a key is never stored without the coordinator that accepts it."""

    address: str
    authority: str
    private_key: str
    invitation_sha256: str


class Preferences(Record):
    version: Version = 2
    given: dict[str, Any]


class Completion(Record):
    """There while the site holds every final model of the last study that it heard from."""

    study: str


@dataclass(frozen=True)
class SiteState:
    folder: SiteFolder

    @property
    def membership(self) -> Path:
        return self.folder.path / "membership.json"

    @property
    def preferences(self) -> Path:
        return self.folder.path / "settings.json"

    @property
    def completion(self) -> Path:
        return self.folder.path / "complete.json"

    @property
    def sent(self) -> SentLog:
        return SentLog(self.folder.path / "sent.jsonl")

    @property
    def pending_key(self) -> Path:
        """The key of an enrolment that is under way, so that a kill cannot spend an invitation on a lost key."""
        return self.folder.path / "pending-key.pem"

    @property
    def last_round(self) -> Path:
        """The last update, with the optimiser's state after it."""
        return self.folder.path / "round.safetensors"

    @property
    def outbox(self) -> Path:
        return self.folder.path / "outbox"

    def remembered(self) -> dict[str, Any]:
        return Preferences.read(self.preferences).given if is_present(self.preferences) else {}

    def settings(
        self, config: Path | None = None, options: Mapping[str, Any] | None = None, *, invited: bool = False
    ) -> tuple[SiteSettings, Preferences]:
        """Options over the file or, without a file, over what is remembered; and what to remember next."""
        given = self.remembered()
        written = read_settings(config) if config else {}
        if config and not written and given.keys() - {"data"}:
            raise InputError(
                f"{config} holds no settings, and would replace all of this site's limits. Restore the file, "
                "or leave --config out to keep them."
            )
        if config:  # a line that is deleted from the file, such as a low min_patients, must cease to apply
            given = {"data": given["data"]} if "data" in given else {}
        if invited:
            given.pop("address", None)  # it stood in for the last invitation's
        layers = [(written, config.parent)] if config else []
        for values, base in [*layers, (options or {}, Path())]:
            values = in_section(values, config or "The site's settings")
            privacy = given.get("privacy", {}) | values.get("privacy", {})
            given |= values | ({"privacy": privacy} if privacy else {})
            if (data := values.get("data")) is not None:
                if not data or not isinstance(
                    data, str | Path
                ):  # an empty path would mean every scan in `base`
                    raise InputError(
                        f"data is {data!r}, but must be a folder's path. Put the path in quotes."
                    )
                given["data"] = str((base / Path(data).expanduser()).absolute())
        for name in ("methods", "backbones", "share"):
            if isinstance(given.get(name), str):
                given[name] = [given[name]]
        settings = parse_settings(SiteSettings, given, str(config or "The site's settings"))
        if "privacy" in self.remembered() and not (settings.privacy or settings.waive_privacy):
            raise InputError(
                f"{self.folder.name} trains with privacy, and {config} would end that and void its guarantee. "
                "Add --epsilon. To give the guarantee up, set waive_privacy: true in the file."
            )
        return settings, Preferences(given=given)

    def data(
        self,
        settings: SiteSettings,
        degradation: Degradation,
        device: torch.device,
        progress: Progress,
        *,
        scoring_only: bool = False,
        split_file: Path | None = None,
    ) -> SiteData:
        """The site's scans, split as its studies have split them."""
        return load_site_data(
            settings.data_folder(self.folder.name),
            settings,
            degradation,
            split_file=split_file or self.folder.split,
            scoring_only=scoring_only,
            evaluate_only=settings.evaluate_only,
            private=settings.privacy is not None,
            device=device,
            progress=progress,
        )

    def study_models(self, method: str | None = None) -> list[Model]:
        """The final models as they were delivered; only of `method`, if that is given."""
        name, paths = self.folder.name, [path for path in self.folder.models() if method in (None, path.stem)]
        if not paths or not is_present(self.membership):
            raise InputError(
                f"{name} holds no {f'{method} ' if method else ''}model from a study. "
                f"Run 'fedct client join --site {name}' first."
            )
        return list(map(load_model, paths))

    def endpoint(self, settings: SiteSettings) -> Endpoint:
        membership = Membership.read(self.membership)
        key = load_key(membership.private_key.encode(), self.membership)
        return Endpoint(settings.address or membership.address, membership.authority, key, self.sent.request)
