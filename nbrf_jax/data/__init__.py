"""Readers that turn every data source into arrays, labels and class names, without JAX."""
