"""Training, from labelled examples to a `Model`."""
