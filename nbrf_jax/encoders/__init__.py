"""Frozen pretrained encoders: their networks, checkpoints, scheduling and feature cache."""
