"""The pictures of an acceptance report. None shows a patient."""

from collections.abc import Iterator, Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedct.core.hounsfield import SOFT_TISSUE_WINDOW_HU
from fedct.metrics.acceptance.acceptance import EDGES, Acceptance, Compared
from fedct.metrics.acceptance.readings import PROFILE_MM, AnatomyReadings, PhantomReadings
from fedct.reports.page import COLOURS, Picture

Names = Mapping[str, str]

# The input's curve often lies on the normal dose's, so that one is drawn wide beneath it.
_LINES: dict[str, dict[str, Any]] = {
    "normal": {"color": COLOURS[0], "linewidth": 4, "alpha": 0.55},
    "input": {"color": COLOURS[1], "linewidth": 1.6},
    "restored": {"color": COLOURS[2], "linewidth": 2},
}
_ALLOWED = "#e2f3e8"
_FREQUENCY = "Frequency (1/mm)"


def phantoms(result: Acceptance, names: Names) -> Picture:
    shown = list(_each(result.phantom, names))
    figure, axes = _figure(len(shown), 3.4)
    low_hu, high_hu = SOFT_TISSUE_WINDOW_HU
    for ax, (readings, style) in zip(axes, shown, strict=True):
        ax.imshow(readings.pictures_hu[0], cmap="gray", vmin=low_hu, vmax=high_hu, interpolation="nearest")
        ax.set_title(style["label"])
        ax.set_axis_off()
    figure.supxlabel(
        f"Clockwise from the top: lung, fat, soft tissue, liver, iodine, bone. Window {low_hu:g} to {high_hu:g} HU.",
        fontsize="medium",
    )
    return Picture.of(figure, "The middle of the phantom, with its rods")


def biases(result: Acceptance) -> Picture:
    figure, (ax,) = _figure(1, 2.5)
    checks = [check for check in result.checks.values() if not check.ratio]
    labels = [check.title.partition(", ")[2].replace("' ", "'\n") for check in checks]
    limits_hu = [check.high or 0 for check in checks]
    ax.bar(
        labels,
        [2 * hu for hu in limits_hu],
        bottom=[-hu for hu in limits_hu],
        color=_ALLOWED,
        label="Tolerance",
    )
    ax.axhline(0, color=COLOURS[0], linewidth=0.8)
    means_hu, margins_hu = [one.judged.mean for one in checks], [one.judged.margin or 0 for one in checks]
    ax.errorbar(labels, means_hu, margins_hu, fmt="o", color=COLOURS[2], capsize=3, label="Restored")
    ax.use_sticky_edges = False
    ax.set_ylabel("Bias (HU)")
    figure.legend(loc="outside right upper", frameon=False)
    return Picture.of(figure, "The bias in each material, within its tolerance")


def spectra(result: Acceptance, names: Names) -> Picture:
    figure, (power, shape) = _figure(2, 2.8)
    for readings, style in _each(result.phantom, names):
        spectrum = readings.spectrum()
        power.plot(spectrum.frequency_per_mm, spectrum.power_hu2_mm2, **style)
        peak = spectrum.power_hu2_mm2.max() or 1
        shape.plot(spectrum.frequency_per_mm, spectrum.power_hu2_mm2 / peak, **style)
    power.set(xlabel=_FREQUENCY, ylabel="Noise power (HU² mm²)", xlim=0, ylim=0)
    shape.set(xlabel=_FREQUENCY, ylabel="Share of its peak", xlim=0, ylim=0)
    power.legend(frameon=False)
    return Picture.of(figure, "Noise power spectra")


def transfers(result: Acceptance, names: Names) -> Picture:
    figure, axes = _figure(len(EDGES), 2.6, sharey=True)
    for ax, rod in zip(axes, EDGES, strict=True):
        ax.axhline(0.5, color=COLOURS[0], linewidth=0.6, linestyle=":")
        for readings, style in _each(result.phantom, names):
            transfer = readings.transfer(rod)
            ax.plot(transfer.frequency_per_mm, transfer.share, **style)
        ax.set(title=f"{abs(rod.contrast_hu):g} HU, {rod.name}", xlabel=_FREQUENCY, xlim=0)
    axes[0].set(ylabel="Task transfer function", ylim=0)
    axes[-1].legend(frameon=False, fontsize="small", loc="lower left")
    return Picture.of(figure, "Task transfer functions at four contrasts")


def lesions(result: Acceptance, names: Names) -> Picture:
    figure, (bars, profiles) = _figure(2, 2.8)
    for phantom, style in _each(result.phantom, names):
        bars.bar_label(
            bars.bar(style["label"], phantom.detectability(), 0.6, color=style["color"]), fmt="%.2f"
        )
    bars.set_ylabel("Detectability d'")
    for anatomy, style in _each(result.anatomy, names):
        profiles.plot(PROFILE_MM, anatomy.profile_hu(), **style)
    profiles.set(xlabel="Distance from the lesion's centre (mm)", ylabel="Contrast (HU)", xlim=0)
    profiles.legend(frameon=False)
    return Picture.of(figure, "Detectability, and the mean profile of the inserted lesions")


def _each[R: (PhantomReadings, AnatomyReadings)](
    compared: Compared[R], names: Names
) -> Iterator[tuple[R, dict[str, Any]]]:
    for images, readings in vars(compared).items():
        if readings:
            yield readings, _LINES[images] | {"label": names[images]}


def _figure(panels: int, height_in: float, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    figure = Figure((9.5, height_in), layout="constrained")
    axes = list(figure.subplots(1, panels, sharey=sharey, squeeze=False)[0])
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes
