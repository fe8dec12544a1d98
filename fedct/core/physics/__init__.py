"""Scanner physics: projection, noise and phantoms."""
