"""Versioned files that fedct keeps."""
