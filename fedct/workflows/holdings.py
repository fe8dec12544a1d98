"""Which models and calibrations a command works with."""

from dataclasses import asdict
from pathlib import Path

from fedct.config import Recipe
from fedct.core.methods.registry import method_class
from fedct.errors import InputError
from fedct.presence import is_present
from fedct.settings import parse_settings
from fedct.storage.calibration_file import Calibration, site_calibrations
from fedct.storage.home import SiteFolder, find_site, site_names
from fedct.storage.model_file import Model, load_model, stated_id


def choose_site(name: str | None, model: Path | str | None) -> SiteFolder:
    """The named site or the only one. A model file needs neither: the machine then keeps its calibrations."""
    if model is not None and name is None and len(site_names()) != 1:
        return SiteFolder.local()
    return find_site(name)


def own_site(name: str | None) -> SiteFolder:
    """Whose ledger pays: the named site's or the only one's, or the machine's if it has no site."""
    return find_site(name) if name or site_names() else SiteFolder.local()


def choose_models(site: SiteFolder, model: Path | str | None, method: str | None) -> list[Model]:
    """The model file, or else the site's newest of each method (only of `method`, if given), personalised."""
    if method is not None:
        method_class(method)
    if model is None:
        paths = [path for path in site.models() if method is None or path == site.model(method)]
        if not paths:
            raise InputError(
                f"Site {site.name} holds no {f'{method} ' if method else ''}model yet. "
                "Let 'fedct client join' finish, choose another --method, or name a model file with --model."
            )
        return [personalised(site, one) or one for one in map(load_model, paths)]
    loaded = load_model(Path(model))
    if method not in (None, loaded.method.name):
        raise InputError(
            f"{model} is a {loaded.method.name} model, not {method}. Name a {method} model with --model or, "
            "if you gave --method, leave it out."
        )
    return [loaded]


def personalised(site: SiteFolder, model: Model) -> Model | None:
    """The site's own version of a study's model."""
    path = site.personal_model(model.id)
    return load_model(path) if is_present(path) else None


def recipe_of(model: Model) -> Recipe:
    """How a study's model was trained, at each site."""
    values = {key: model.provenance.get(key) for key in ("preset", "training")}
    values |= {"method": model.method.name, "model": asdict(model.method.settings)}
    return parse_settings(Recipe, values, f"The recipe of model {model.id}")


def ids_in_use(site: SiteFolder) -> set[str | None]:
    """Of the models that `choose_models` gives, without the cost of building them."""
    ids = map(stated_id, site.models())
    return {stated_id(own) if is_present(own := site.personal_model(str(one))) else one for one in ids}


def calibrations_of(model: Model, site: SiteFolder) -> list[tuple[Path, Calibration]]:
    """Those that this model can use, newest first."""
    return [entry for entry in method_calibrations(model, site) if entry[1].model_id == model.id]


def method_calibrations(model: Model, site: SiteFolder) -> list[tuple[Path, Calibration]]:
    """Those for any model of this one's method, newest first."""
    stored = site_calibrations(*{site, SiteFolder.local()})
    return [entry for entry in stored if entry[1].method == model.method.name]
