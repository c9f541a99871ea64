"""Trainable networks that map inputs to features. The registry lists them by name.

A backbone is a Linen module with the attributes `convolution` and `dtype`, called as
`(inputs [rows, ...], valid_row_count=None) -> features [rows, features]`.

In training, `valid_row_count` is the number of leading rows that are neither padding nor noise.
All rows are normalized by the statistics of those rows, which are written to `batch_stats`. The
training step maintains their moving average, and supplies the PRNG streams `pooling` and `dropout`.
In inference, `valid_row_count` is None and the module reads `batch_stats`.

The names of parameters, variables and submodules are keys in model files.
"""
