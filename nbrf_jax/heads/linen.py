"""The stacked fields as a Linen module."""

from flax import linen as nn
from jax import Array

from nbrf_jax.heads import fields


class ReceptiveFields(nn.Module):
    """Map features [batch, in_features] to logits [batch, num_classes, outputs].

    The module's only parameter, `fields`, is the dictionary that `heads.init` returns.

    Attributes:
        num_classes: the number of fields.
        hidden: the number of hidden units in each field.
        outputs: the number of logits of each field, 2 or 3.
        looped: whether to use `apply_looped` instead of `apply`.
    """

    num_classes: int
    hidden: int = 500
    outputs: int = 3
    looped: bool = False

    @nn.compact
    def __call__(self, features: Array) -> Array:
        sizes = (self.num_classes, features.shape[-1], self.hidden, self.outputs)
        params = self.param("fields", fields.init, *sizes)
        return (fields.apply_looped if self.looped else fields.apply)(params, features)
