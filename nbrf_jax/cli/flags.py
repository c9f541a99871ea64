"""Flags and argument types that several commands share."""

import argparse
from contextlib import suppress
from dataclasses import Field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from nbrf_jax.config.registry import BACKBONES, DEFAULT_TRAINABLE_BACKBONE, PAPER_DEFAULTS
from nbrf_jax.config.run_config import RunConfig
from nbrf_jax.config.settings import DEFAULT_CONFIDENCE, Config

if TYPE_CHECKING:
    from nbrf_jax.model.classifier import Model

SETTING_FIELDS = {field.name: field for field in fields(RunConfig)}
MODEL_HELP = "a model file, or a run directory"


class ArgumentContainer(Protocol):
    """An argument parser, or one of its groups."""

    def add_argument(self, *names: str, **options: Any) -> argparse.Action: ...


def format_flag(name: str) -> str:
    """Return the flag of the parameter `name`: `--label-column` for `label_column`."""
    return "--" + name.replace("_", "-")


def get_setting_help(name: str) -> str:
    """Return the help text of the `RunConfig` field `name`, without its defaults."""
    return SETTING_FIELDS[name].metadata["help"]


def add_setting_flag(
    container: ArgumentContainer, field: Field[Any], help_text: str | None = None
) -> None:
    """Add the flag of a setting. It appears among the parsed options only if it is passed.

    Args:
        container: the parser or group to add it to.
        field: a dataclass field from `define_setting`.
        help_text: replaces the field's help text and list of defaults.
    """
    metavar = field.name.rpartition("_")[2].upper()
    options_by_type: dict[type, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        int: {"metavar": metavar, "type": _parse_number},
        float: {"metavar": metavar, "type": _parse_number},
        str: {"metavar": metavar},
        tuple: {"metavar": metavar, "nargs": "+", "action": "extend"},
    }
    container.add_argument(
        format_flag(field.name),
        default=argparse.SUPPRESS,
        help=help_text or field.metadata["help"] + _format_defaults(field),
        **options_by_type[field.metadata["constraint"].value_type]
        | field.metadata.get("argparse", {}),
    )


def _format_defaults(field: Field[Any]) -> str:
    default = field.metadata.get("fallback", field.default)
    defaults = [] if default is None else [f"default: {default}"]
    if field.name in (backbone_defaults := BACKBONES[DEFAULT_TRAINABLE_BACKBONE].defaults):
        defaults.append(f"on {DEFAULT_TRAINABLE_BACKBONE}, {backbone_defaults[field.name]}")
    if field.name in PAPER_DEFAULTS:
        defaults.append(f"for the paper's variants, {PAPER_DEFAULTS[field.name]}")
    return f" ({'; '.join(defaults)})" if defaults else ""


def add_run_config_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--config` and a flag for each field of `RunConfig` to `parser`."""
    parser.add_argument("--config", metavar="FILE", help="TOML settings; flags override them")
    data_group, training_group = map(parser.add_argument_group, ("data", "training"))
    training_names = {field.name for field in fields(Config)}
    for name, field in SETTING_FIELDS.items():
        add_setting_flag(training_group if name in training_names else data_group, field)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """Add the argument `model`, `--weights` and `--domain` to `parser`."""
    parser.add_argument("model", type=Path, help=MODEL_HELP)
    parser.add_argument(
        "--weights", type=Path, metavar="DIR", help="the pretrained backbone's files, if they moved"
    )
    parser.add_argument("--domain", metavar="NAME", help="the domain of a multi-domain model")


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    """Add the argument `data` and the column flags to `parser`."""
    parser.add_argument("data", help="labelled examples, in any format that train reads")
    add_column_flags(parser)


def add_column_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--label-column` and `--drop-columns` to `parser`."""
    parser.add_argument("--label-column", metavar="COLUMN", help=get_setting_help("label_column"))
    parser.add_argument(
        "--drop-columns",
        nargs="+",
        action="extend",
        default=[],
        metavar="COLUMN",
        help=get_setting_help("drop_columns"),
    )


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    """Add `--json` to `parser`, as the option `as_json`."""
    parser.add_argument("--json", action="store_true", dest="as_json", help="print JSON, not text")


def add_shard_flag(parser: argparse.ArgumentParser, item_name: str) -> None:
    """Add `--shard` to `parser`. `item_name` is the plural name of what is sharded."""
    parser.add_argument(
        "--shard",
        type=_parse_shard,
        default=(0, 1),
        metavar="I/N",
        help=f"process shard I of N of the {item_name}; I may count from 0 or from 1",
    )


class ThresholdOverrides(NamedTuple):
    """The values of the flags from `add_threshold_flags`."""

    threshold: float | None
    keep: float | None
    max_error: float | None
    confidence: float

    def apply_to(self, model: "Model") -> "Model":
        """Return `model` with the rejection rule that these flags request."""
        if self.threshold is not None:
            model = model.with_threshold(self.threshold)
        if self.keep is not None:
            model = model.with_keep(self.keep)
        if self.max_error is not None:
            model = model.with_max_error(self.max_error, self.confidence)
        return model


def add_threshold_flags(parser: argparse.ArgumentParser) -> ArgumentContainer:
    """Add the flags that change a trained model's rejection rule to `parser`.

    Returns:
        The mutually exclusive group of the flags that set the threshold.
    """
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--threshold", type=float, metavar="SCORE", help="reject scores up to this one, from 0 to 1"
    )
    group.add_argument(
        "--keep",
        type=float,
        metavar="SHARE",
        help="calibrate the threshold to this acceptance rate on known classes",
    )
    parser.add_argument(
        "--max-error", type=float, metavar="SHARE", help=get_setting_help("max_error")
    )
    parser.add_argument(
        "--confidence",
        type=float,
        default=DEFAULT_CONFIDENCE,
        help="confidence level of the --max-error bound (default: %(default)s)",
    )
    return group


def parse_positive_int(text: str) -> int:
    """Parse `text` as an integer of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def parse_index_and_count(text: str) -> tuple[int, int]:
    """Parse `text` of the form `I/N`, where 0 <= I <= N and N >= 1."""
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) <= int(count) > 0):
        raise argparse.ArgumentTypeError(f"expected I/N with I <= N, such as 1/4, got {text!r}")
    return int(index), int(count)


def _parse_shard(text: str) -> tuple[int, int]:
    """N/N is shard 0, so that a job array may count from 0 or from 1."""
    index, shard_count = parse_index_and_count(text)
    return index % shard_count, shard_count


def _parse_number(text: str) -> int | float | str:
    """Non-numeric text is returned unchanged, for the setting's constraint to validate."""
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return text
