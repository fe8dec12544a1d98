"""One method's comparison, as a chart and as a section of a page."""

from collections.abc import Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedct.comparison import tables
from fedct.comparison.results import ROLES, SiteResults, comparable, owners
from fedct.reports.page import COLOURS, Part, Picture, Section

_MOST_LABELLED = 8  # sites, beyond which a cell has no room for its number
_STYLE = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


def section(method: str, sites: Sequence[SiteResults], picture: Picture | None) -> Section:
    parts: list[Part] = [*tables.findings(sites), tables.sites_table(sites), tables.sites_caption(sites)]
    parts += [picture] if picture else []
    if matrix := tables.matrix_table(sites):
        parts += [matrix, tables.MATRIX_CAPTION]
    return Section(method, [*parts, *tables.advice(sites)])


def chart(sites: Sequence[SiteResults]) -> Picture | None:
    if not (sites := comparable(sites)):
        return None
    travelled = any(one.visitors for one in sites)
    with rc_context(_STYLE):  # type: ignore[arg-type]
        height = 1.5 + min(0.5 * len(sites), 4 + 0.15 * len(sites))
        figure = Figure((10, max(height, 3.2 * travelled)), layout="constrained")
        axes = figure.subplots(1, 1 + travelled, squeeze=False)[0]
        _gains(axes[0], sites)
        if travelled:
            _matrix(axes[1], sites)
        return Picture.of(figure, "Each model's gain in PSNR at each site")


def _gains(axes: Axes, sites: Sequence[SiteResults]) -> None:
    roles = [role for role in ROLES[1:] if any(role in one.scores for one in sites)]
    height = 0.8 / len(roles)
    for place, role in enumerate(roles):
        gains = {
            row: gain for row, one in enumerate(sites) if (gain := one.gain_db(one.scores.get(role), "input"))
        }
        rows = [row - 0.4 + (place + 0.5) * height for row in gains]
        means = [gain.mean for gain in gains.values()]
        bars = axes.barh(rows, means, height, color=COLOURS[ROLES.index(role)], label=role)
        if len(sites) <= _MOST_LABELLED:
            axes.bar_label(bars, fmt="%+.2f", padding=2, fontsize=7)
    axes.set_yticks(range(len(sites)), [tables.label(one).replace(" (", "\n(") for one in sites])
    axes.set(ylim=(len(sites) - 0.5, -0.5), xlabel="dB")
    axes.margins(x=0.12)
    axes.set_title("Gain in PSNR over the input", loc="left", weight="bold")
    axes.legend(
        ncols=len(roles), frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.2), columnspacing=1
    )


def _matrix(axes: Axes, sites: Sequence[SiteResults]) -> None:
    names = owners(sites)
    gains = [[one.gain_db(one.model_of(owner), "federated") for one in sites] for owner in names]
    values_db = np.array([[gain.mean if gain else np.nan for gain in row] for row in gains])
    reach_db = max(1.0, float(np.nanmax(np.abs(values_db))))
    image = axes.imshow(values_db, cmap="RdBu_r", vmin=-reach_db, vmax=reach_db, aspect="auto")
    crowded = max(values_db.shape) > _MOST_LABELLED
    if crowded:
        axes.figure.colorbar(image, label="dB")
    else:
        for (row, column), value in np.ndenumerate(values_db):
            text, colour = (
                "-" if np.isnan(value) else f"{value:+.2f}",
                "white" if abs(value) > 0.6 * reach_db else "black",
            )
            axes.text(column, row, text, ha="center", va="center", color=colour)
    axes.set_xticks(range(len(sites)), [one.site for one in sites], rotation=90 * crowded)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="scored at", ylabel="trained alone at")
    axes.set_title("Own model minus the federated one, in dB", loc="left", weight="bold")
