"""A model's resolved configuration, as plain data."""

from dataclasses import dataclass
from typing import Any, Literal

from nbrf_jax.config.registry import (
    BACKBONES,
    CUSTOM_BACKBONE,
    SCORERS,
    VARIANTS,
    BackboneSpec,
    ScorerSpec,
    VariantSpec,
    import_reference,
)
from nbrf_jax.config.settings import ResolvedConfig
from nbrf_jax.data.preprocessing import Preprocessing
from nbrf_jax.errors import InputError
from nbrf_jax.model.serialization import decode_record, encode_record


@dataclass(frozen=True, eq=False)
class CustomBackbone:
    """A user's Linen module. It may contain lists, so it is hashed by identity."""

    module: Any


@dataclass(frozen=True)
class Plan:
    """The resolved settings, and the preprocessing of the inputs."""

    settings: ResolvedConfig
    preprocessing: Preprocessing
    widths: tuple[int, ...] | None = None  # each layer's filter count after pruning

    @property
    def variant(self) -> VariantSpec:
        return VARIANTS[self.settings.variant]

    @property
    def backbone(self) -> BackboneSpec:
        return BACKBONES[self.settings.backbone]

    @property
    def scorer(self) -> ScorerSpec:
        return SCORERS[self.settings.scorer]

    @property
    def feature_type(self) -> Literal["learned", "pretrained", "pixels", "given"]:
        """The origin of the heads' features. All but "learned" are fixed."""
        if self.backbone.module is not None:
            return "learned"
        if self.backbone.pretrained is not None:
            return "pretrained"
        return "pixels" if len(self.preprocessing.shape) == 3 else "given"

    def create_network(
        self, input_shape: tuple[int, ...], num_classes: int, custom: CustomBackbone | None
    ) -> Any:
        """Create the variant's `Architecture`.

        Args:
            input_shape: the shape of one output of the feature extractor.
            num_classes: the number of heads.
            custom: the user's module, required if and only if the backbone is "custom".
        """
        backbone = self.settings.backbone
        if (custom is None) == (backbone == CUSTOM_BACKBONE):
            raise InputError(
                "this model has a custom backbone; in Python, pass its Linen module as `backbone`"
                if custom is None
                else f"this model's backbone is {backbone}, so `backbone` must not be a module"
            )
        arguments = (self.variant.name, input_shape, num_classes, self.settings.hidden, backbone)
        create = import_reference(self.variant.solver.create_network)
        return create(*arguments, custom_backbone=custom, widths=self.widths)

    def to_stored(self) -> dict[str, Any]:
        """Return the plan's entry in a model file's header."""
        return {
            "settings": self.settings.get_training_settings(),
            "preprocessing": encode_record(self.preprocessing),
            "widths": self.widths,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Plan":
        """Invert `to_stored`."""
        preprocessing: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in stored["preprocessing"].items()
        }
        widths = stored["widths"] and tuple(stored["widths"])
        return cls(
            ResolvedConfig(**stored["settings"]),
            decode_record(Preprocessing, preprocessing),
            widths,
        )
