"""The configuration of a run, and its TOML files. Importing it loads only the standard library."""

import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nbrf_jax.config.constraints import OPEN_UNIT_INTERVAL, STRING, STRING_LIST, define_setting
from nbrf_jax.config.settings import DEFAULT_PRUNING_FRACTION, Config
from nbrf_jax.errors import InputError, add_error_context
from nbrf_jax.files import get_resource_directory

CONFIG_DIRECTORY = get_resource_directory("configs")


@dataclass(frozen=True)
class RunConfig(Config):
    """Training settings, and the data that they apply to."""

    dataset: str = define_setting(
        "sample",
        STRING,
        "sample, mnist, fashion_mnist, kmnist, cifar10, tfds:NAME, a directory, or a .zip, .npz "
        "or table file",
    )
    foreign: tuple[str, ...] | None = define_setting(
        None,
        STRING_LIST,
        "out-of-distribution (OOD) test sets, used only for evaluation",
        argparse={"nargs": "*"},  # an empty list disables the default OOD sets
    )
    known: tuple[str, ...] | None = define_setting(
        None, STRING_LIST, "train on these classes only; the others become the OOD set unseen"
    )
    outliers: str | None = define_setting(
        None, STRING, "a dataset for outlier exposure, which replaces the variant's noise"
    )
    label_column: str | None = define_setting(
        None, STRING, "the table column that holds the labels"
    )
    drop_columns: tuple[str, ...] | None = define_setting(
        None, STRING_LIST, "table columns to ignore"
    )
    test_share: float | None = define_setting(
        None, OPEN_UNIT_INTERVAL, "pool all splits and hold out this fraction as the test set"
    )
    add_to: str | None = define_setting(
        None,
        STRING,
        "a model with the separable backbone, to which this dataset is added as a new domain",
        argparse={"metavar": "MODEL"},
    )
    domain: str | None = define_setting(
        None, STRING, "the domain name in a multi-domain model (default: the dataset's name)"
    )

    @property
    def domain_name(self) -> str:
        """`domain`, or the dataset's name if that is unset."""
        return self.domain or Path(self.dataset).stem

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that are not None, by name."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def to_toml(self) -> str:
        """Return `to_dict()` as a TOML document."""
        import tomli_w

        return tomli_w.dumps(self.to_dict())


@dataclass(frozen=True)
class PruningConfig(RunConfig):
    """The model to prune, the fraction to remove, and the fine-tuning data and settings."""

    pruned_from: str | None = define_setting(None, STRING, "path of the model to prune")
    share: float = define_setting(
        DEFAULT_PRUNING_FRACTION, OPEN_UNIT_INTERVAL, "fraction of the weights to remove"
    )


def merge_settings(*layers: Mapping[str, Any]) -> RunConfig:
    """Build a `RunConfig` from layers of settings.

    Args:
        *layers: settings by name. A later layer overrides an earlier one.

    Returns:
        The config, with absolute paths so that it is independent of the working directory.
    """
    from nbrf_jax.data.sources import resolve_source

    config = RunConfig()
    for settings in layers:
        config = config.with_overrides(settings)
    return config.with_overrides(
        {
            "dataset": resolve_source(config.dataset),
            "foreign": config.foreign and [resolve_source(source) for source in config.foreign],
            "weights": config.weights and Path(config.weights).expanduser().resolve(),
            "add_to": config.add_to and Path(config.add_to).expanduser().resolve(),
            "outliers": config.outliers and resolve_source(config.outliers),
        }
    )


def read_settings(config: str | Path) -> dict[str, Any]:
    """Read and validate the settings of one training run.

    Args:
        config: the path of a TOML file, or the name of a packaged config such as `paper_mnist`.

    Returns:
        The settings by name, as written in the file.
    """
    path, settings = read_toml(config)
    with add_error_context(path):
        if not settings:
            raise InputError("`config` must contain at least 1 setting, got 0")
        if "grid" in settings:
            raise InputError("this config defines a grid of runs; pass it to the sweep command")
        if "pruned_from" in settings:
            raise InputError(
                "this config belongs to a pruning run; repeat or resume it with the prune command"
            )
        RunConfig().with_overrides(settings)
    return settings


def read_toml(config: str | Path) -> tuple[Path, dict[str, Any]]:
    """Read a config without validating its settings.

    Args:
        config: the path of a TOML file, or the name of a packaged config.

    Returns:
        The path of the file, and its table with normalized keys.
    """
    path = Path(config).expanduser()
    if not path.is_file() and path.parent in (Path(), Path("configs")):
        path = CONFIG_DIRECTORY / f"{path.name.removesuffix('.toml')}.toml"
    if not path.is_file():
        names = ", ".join(sorted(file.stem for file in CONFIG_DIRECTORY.glob("*.toml")))
        raise InputError(f"config {config} not found; expected a TOML file or one of {names}")
    with add_error_context(path):
        try:
            table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise InputError(f"not valid TOML in UTF-8 ({error})") from error
        return path, normalize_keys(table)


def normalize_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return `table` with lower-case keys, in which underscores replace hyphens."""
    settings: dict[str, Any] = {}
    for key, value in table.items():
        if (name := key.lower().replace("-", "_")) in settings:
            raise InputError(f"setting {name} appears twice, in different spellings; remove one")
        settings[name] = value
    return settings
