"""Physics acceptance: what a restoration does to HU, noise, resolution and faint lesions."""
