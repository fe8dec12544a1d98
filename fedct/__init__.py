"""Federated CT restoration: hospitals train together without sharing images."""
