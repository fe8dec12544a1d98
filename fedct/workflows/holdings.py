"""Which models and calibrations a command works with."""

from pathlib import Path

from fedct.core.methods.registry import method_class
from fedct.errors import InputError
from fedct.storage.calibration_file import Calibration, site_calibrations
from fedct.storage.home import SiteFolder, find_site, site_names
from fedct.storage.model_file import Model, load_model


def choose_site(name: str | None, model: Path | str | None) -> SiteFolder:
    """The named site or the only one. A model file needs neither: the machine then keeps its calibrations."""
    if model is not None and name is None and len(site_names()) != 1:
        return SiteFolder.local()
    return find_site(name)


def own_site(name: str | None) -> SiteFolder:
    """Whose ledger pays: the named site's or the only one's, or the machine's if it has no site."""
    return find_site(name) if name or site_names() else SiteFolder.local()


def choose_models(site: SiteFolder, model: Path | str | None, method: str | None) -> list[Model]:
    """The model file, or else the site's newest of each method; only of `method`, if that is given."""
    if method is not None:
        method_class(method)
    if model is None:
        paths = [path for path in site.models() if method is None or path == site.model(method)]
        if not paths:
            raise InputError(
                f"Site {site.name} holds no {f'{method} ' if method else ''}model yet. "
                "Let 'fedct client join' finish, choose another --method, or name a model file with --model."
            )
        return [load_model(path) for path in paths]
    loaded = load_model(Path(model))
    if method not in (None, loaded.method.name):
        raise InputError(f"{model} is a {loaded.method.name} model, not {method}. Leave --method out.")
    return [loaded]


def calibrations_of(model: Model, site: SiteFolder) -> list[tuple[Path, Calibration]]:
    """Those that this model can use, newest first."""
    stored = site_calibrations(*{site, SiteFolder.local()})
    return [(path, calibration) for path, calibration in stored if calibration.model_id == model.id]
