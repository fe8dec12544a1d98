"""Where state lives: under FEDCT_HOME, the coordinator's and each site's apart."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from fedct.errors import InputError
from fedct.presence import present_in


def home_folder() -> Path:
    return Path(os.environ.get("FEDCT_HOME") or platformdirs.user_data_dir("fedct")).expanduser().absolute()


def private_folder(path: Path) -> Path:
    """Create a folder that only its owner can enter."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def checked_site_name(name: str) -> str:
    """Site names become folder and run names, so they are plain."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}", name):
        raise InputError(
            f"{name!r} is not a site name. Use up to 63 letters, digits, '-' or '_', "
            "starting with a letter or digit."
        )
    return name


@dataclass(frozen=True)
class SiteFolder:
    """The paths of one site's state."""

    path: Path

    @classmethod
    def named(cls, name: str, home: Path | None = None) -> SiteFolder:
        return cls((home or home_folder()) / "sites" / checked_site_name(name))

    @classmethod
    def local(cls) -> SiteFolder:
        """What the machine keeps for work without a site."""
        return cls(home_folder() / "local")

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def calibrations(self) -> Path:
        return self.path / "calibrations"

    @property
    def split(self) -> Path:
        """Which patients train and which are held out."""
        return self.path / "split.json"

    def model(self, method: str) -> Path:
        """The newest model of a method."""
        return self.path / "models" / f"{method}.safetensors"

    def personal_model(self, model_id: str) -> Path:
        """The site's own version of one model. It never leaves."""
        return self.path / "models" / "personal" / f"{model_id}.safetensors"

    def models(self) -> list[Path]:
        return present_in(self.path / "models", "*.safetensors")


def site_names(home: Path | None = None) -> list[str]:
    return [path.name for path in present_in((home or home_folder()) / "sites") if path.is_dir()]


def find_site(name: str | None, home: Path | None = None) -> SiteFolder:
    """The named site, or the only one on this machine."""
    names = site_names(home)
    if name is None and len(names) == 1:
        name = names[0]
    if name is not None and name in names:
        return SiteFolder.named(name, home)
    if not names:
        raise InputError(
            "This machine has no site yet. Run 'fedct client join' first. "
            "Without a site, calibrate and denoise take a model file with --model, or --model starter."
        )
    found = "several sites" if name is None else f"no site {name!r}"
    raise InputError(f"This machine has {found}. Choose one with --site: {', '.join(names)}.")
