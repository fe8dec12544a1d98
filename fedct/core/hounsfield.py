"""Landmarks on the Hounsfield scale."""

AIR_HU = -1000.0
BODY_HU = -500.0
"""Anything denser counts as the body."""
SOFT_TISSUE_HU = (-200.0, 300.0)
"""From fat to enhanced organs."""
SOFT_TISSUE_WINDOW_HU = (-160.0, 240.0)
WATER_PER_MM = 0.0192
"""Water's linear attenuation at a usual effective energy of about 70 keV."""
