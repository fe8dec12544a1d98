"""Restoration methods behind one interface."""
