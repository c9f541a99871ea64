"""Settings, their constraints, and the component registries. They load without JAX."""
