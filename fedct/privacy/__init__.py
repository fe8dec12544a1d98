"""Differential privacy for each patient: DP-SGD on a small adapter."""
