"""End-to-end jobs: training runs, sweeps, hyperparameter searches, audits and sorting."""
