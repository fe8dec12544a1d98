"""A model as a MONAI bundle, which runs where fedct is not installed."""
