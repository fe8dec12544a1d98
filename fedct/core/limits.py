"""Range checks for settings."""


def require_within(low: float, high: float, /, **values: float | None) -> None:
    """Raise ValueError, naming the setting, unless each value is unset or lies in [low, high]."""
    for name, value in values.items():
        if value is not None and not low <= value <= high:
            raise ValueError(f"{name} is {value}, but must be between {low:g} and {high:g}")


def require_hu_range(hu_range: tuple[float, float]) -> None:
    require_within(-1500, -1000, **{"hu_range[0]": hu_range[0]})
    require_within(0, 1e5, **{"hu_range[1]": hu_range[1]})


def require_scaling(
    hu_range: tuple[float, float], input_unit_hu: float, output_unit_hu: float, loss_floor_hu: float | None
) -> None:
    """The settings by which a denoiser scales HU for its network and its loss."""
    require_hu_range(hu_range)
    require_within(1, 1e5, input_unit_hu=input_unit_hu, output_unit_hu=output_unit_hu)
    require_within(1, 1000, relative_loss_floor_hu=loss_floor_hu)
