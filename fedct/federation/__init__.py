"""Studies: a coordinator and its sites train together over Flower's SuperLink."""

from fedct.telemetry import switch_off_telemetry

switch_off_telemetry()  # here, so that no module of this package can import Flower first
