"""Readers for CSV, TSV and JSON Lines tables."""
