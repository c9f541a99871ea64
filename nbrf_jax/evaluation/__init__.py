"""Metrics, test sets, baselines and result files. A higher score means more in-distribution."""
