"""Figures, tables, CSV files and self-contained HTML reports."""
