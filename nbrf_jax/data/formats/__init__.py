"""Readers for array formats and published datasets."""
