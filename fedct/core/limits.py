"""Range checks for settings."""


def require_within(low: float, high: float, /, **values: float | None) -> None:
    """Raise ValueError, naming the setting, unless each value is unset or lies in [low, high]."""
    for name, value in values.items():
        if value is not None and not low <= value <= high:
            raise ValueError(f"{name} is {value}, but must be between {low:g} and {high:g}")
