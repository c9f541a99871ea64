"""The gradient descent solver, for one seed or for several under `jax.vmap`."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from nbrf_jax.config.settings import THRESHOLD_SEARCH, ResolvedConfig
from nbrf_jax.data.splits import split_stratified
from nbrf_jax.data.summary import summarise
from nbrf_jax.device import get_default_device_config
from nbrf_jax.errors import DivergedError, InputError
from nbrf_jax.model.calibration import FitResult
from nbrf_jax.model.network import Network, Weights
from nbrf_jax.model.thresholds import search_threshold
from nbrf_jax.noise import SOURCES_PER_MEAN, Noise, take_from_pool
from nbrf_jax.training.assembly import create_learner, select_noise
from nbrf_jax.training.checkpoint import Checkpoint, Progress
from nbrf_jax.training.device_loop import DeviceLoop, MetricAccumulator, StreamingLoop
from nbrf_jax.training.loop import Trainer
from nbrf_jax.training.noise_samples import precompute_noise, requires_pixels
from nbrf_jax.training.sharding import Placement
from nbrf_jax.training.task import SplitIndices, Task


@dataclass
class TrainingRun:
    """A run that is ready to start or resume."""

    network: Network  # configured for prediction
    trainer: Trainer
    progress: Progress
    split: SplitIndices
    signature: tuple[object, ...]  # everything that the run depends on, except its seed

    def get_result(self) -> FitResult:
        """Return the best weights, after the trainer has finished."""
        progress, loop = self.progress, self.trainer.loop
        metadata = {
            "steps": int(progress.state.step),
            "best_epoch": progress.best_epoch,
            "history": progress.history,
            "compile_seconds": loop.compile_seconds,
            "train_seconds": progress.seconds,
        }
        weights = loop.placement.unreplicate(progress.best[0])
        order = self.trainer.shuffle_indices(0)
        should_search = self.trainer.settings.threshold == THRESHOLD_SEARCH
        threshold = self._search_threshold(order) if should_search else None
        indices = (np.asarray(order), self.split.calibration)
        return FitResult(self.network, weights, *indices, None, threshold, metadata)

    def _search_threshold(self, indices: jax.Array) -> float:
        """Run the paper's grid search, on the training examples and their noise."""
        weights, moments = self.progress.best
        state = self.progress.state._replace(weights=weights, moments=moments)
        _, output = self.trainer.loop.evaluate(self.trainer.settings.seed, state, indices, indices)
        output = jax.device_get(output)
        return search_threshold(
            *(x[output.mask] for x in (output.score, output.best_class, output.labels))
        )


def fit_heads(task: Task) -> FitResult:
    """Train the heads and backbone of `task`, resuming from its checkpoint if that exists."""
    run = prepare_run(task)
    run.trainer.run(run.progress)
    return run.get_result()


def prepare_run(task: Task) -> TrainingRun:
    """Split the examples of `task`, build its loop, and initialize or restore its state."""
    settings, inputs, options = task.plan.settings, task.examples.inputs, task.options
    split, placement = get_split(task), Placement(tuple(options.devices))
    device_config = options.device_config or get_default_device_config()
    network = replace(task.create_network(), device_config=device_config)
    step_network = network
    if options.devices:
        step_network = replace(
            network, device_config=device_config.with_sharding(placement.is_multi_host)
        )
    noise, outliers = _prepare_step_noise(task, split.train)
    frozen_params = task.warm_start.frozen_params if task.warm_start else ()
    learner = create_learner(settings, step_network, noise, len(split.train))
    learner = replace(learner, frozen_params=frozen_params, placement=placement)
    loop_type = StreamingLoop if inputs.nbytes > device_config.max_resident_bytes else DeviceLoop
    batch_size = min(settings.batch_size, len(split.train))
    loop = loop_type(learner, batch_size, inputs, task.indices, outliers)

    digest = _hash_data(task)
    checkpoint = Checkpoint(options.checkpoint, settings, digest) if options.checkpoint else None
    progress = _initialize_progress(task, loop, split.train, checkpoint)
    placement.check_equal_across_hosts((settings, digest, int(progress.state.step)))
    trainer = Trainer(settings, loop, split.train, split.validation, options.observer, checkpoint)
    weights = progress.state.weights
    frozen_count = sum(weights.params["backbone"][name].size for name in frozen_params)
    options.observer.on_start(
        {
            **{name: len(indices) for name, indices in split._asdict().items()},
            "epochs": settings.epochs,
            "steps": trainer.last_step,
            "parameters": network.count_parameters(weights) - frozen_count,
            "device": jax.devices()[0].device_kind,
            "devices": len(options.devices) or 1,
            "step": int(progress.state.step),
        }
    )
    signature = (learner, settings.with_overrides({"seed": 0}), digest)
    return TrainingRun(network, trainer, progress, split, signature)


def draw_split(task: Task) -> SplitIndices:
    """Draw a stratified split of `task` from its seed, keeping duplicates together."""
    settings, labels, groups = task.plan.settings, task.indices, task.groups
    rng = np.random.default_rng([settings.seed, 0])
    remaining, validation = split_stratified(labels, settings.validation_share, rng, groups)
    fraction = _get_calibration_fraction(settings) * len(labels) / len(remaining)
    train, calibration = split_stratified(labels[remaining], fraction, rng, groups[remaining])
    return SplitIndices(remaining[train], validation, remaining[calibration])


def get_split(task: Task) -> SplitIndices:
    """Return the split of `task`, or a drawn one, after checking that each part is large enough."""
    settings, split = task.plan.settings, task.split or draw_split(task)
    if (
        len(split.train) < SOURCES_PER_MEAN
        or (settings.validation_share and not len(split.validation))
        or (_get_calibration_fraction(settings) and not len(split.calibration))
    ):
        raise InputError(
            f"{len(np.unique(task.groups))} distinct examples are too few for the training, "
            "validation and calibration splits; add more examples of each class"
        )
    return split


def _get_calibration_fraction(settings: ResolvedConfig) -> float:
    return (settings.calibration_share or 0) if settings.keep or settings.max_error else 0


def _prepare_step_noise(task: Task, indices: ndarray) -> tuple[Noise | None, ndarray | None]:
    """Return the steps' noise, and its pool [count, *input_shape] if that is fixed."""
    if task.outliers is not None:
        return Noise(take_from_pool, "images"), task.outliers.inputs
    noise = select_noise(task.plan.settings, task.generator)
    needs_encoder = noise and requires_pixels(noise) and not task.stage.encoder.preserves_inputs
    if noise and needs_encoder and task.plan.settings.noise_ratio:
        return Noise(take_from_pool, "images"), precompute_noise(task, noise, indices)
    return noise, None


def _hash_data(task: Task) -> str:
    """Hash all the data that the steps depend on. Checkpoints store the result."""
    components = (
        task.examples.fingerprints.tobytes(),
        task.indices.astype("<i8").tobytes(),
        task.stage.encoder.fingerprint.encode(),
        getattr(task.generator, "__qualname__", "").encode(),
        task.outliers.fingerprints.tobytes() if task.outliers else b"",
        task.warm_start.identity if task.warm_start else b"",
    )
    return hashlib.sha256(b"".join(components)).hexdigest()


def _initialize_progress(
    task: Task, loop: DeviceLoop, indices: ndarray, checkpoint: Checkpoint | None
) -> Progress:
    summary = summarise(task.examples.inputs, task.indices, indices)
    state = loop.init(task.plan.settings.seed, summary)
    if (warm_start := task.warm_start) is not None:
        # The state is donated, so it must not alias the original model's arrays.
        inherited = (warm_start.params, warm_start.batch_stats)
        params, batch_stats = jax.device_put(inherited, may_alias=False)
        weights = Weights(state.weights.params | params, state.weights.batch_stats | batch_stats)
        state = state._replace(weights=weights)
    best = jax.device_put((state.weights, state.moments), may_alias=False)
    progress = Progress(state, MetricAccumulator.create(), best)
    if checkpoint is not None and checkpoint.path.exists():
        progress = checkpoint.load(progress)
    arrays = (progress.state, progress.metrics, progress.best)
    progress.state, progress.metrics, progress.best = loop.placement.replicate(arrays)
    return progress


@jax.jit
def stack_trees(trees: list[Any]) -> Any:
    """Stack the arrays of `trees` along a new leading axis."""
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)


@jax.jit
def _index_tree(stacked: Any, index: int) -> Any:
    return jax.tree.map(lambda array: array[index], stacked)


def train_seeds(runs: Sequence[TrainingRun]) -> list[DivergedError | None]:
    """Train several runs at once, under `jax.vmap`.

    Each has its own split, order, noise and early stopping. A finished run stays in the stack and
    is ignored, because a smaller stack would need recompilation.

    Args:
        runs: unstarted runs that differ only in their seed.

    Returns:
        Each run's error, or None if it succeeded.
    """
    first = runs[0].trainer
    if not first.loop.supports_vmap:
        raise InputError("this data does not fit on the device; train one seed at a time")
    if len({run.signature for run in runs}) > 1 or any(run.progress.state.step for run in runs):
        raise InputError("only new runs with the same data and settings can train together")
    for run in runs:
        run.trainer = replace(run.trainer, loop=first.loop, checkpoint=None)
    seeds = [run.trainer.settings.seed for run in runs]
    states = stack_trees([run.progress.state for run in runs])
    errors: list[DivergedError | None] = [None] * len(runs)
    active_runs, step = dict(enumerate(runs)), 0
    while active_runs:
        epoch = step // first.steps_per_epoch + 1
        orders = stack_trees([run.trainer.shuffle_indices(epoch) for run in runs])
        step_count = min(first.steps_per_epoch, first.last_step - step)
        states, metrics = first.loop.train_seeds(seeds, states, orders, step_count)
        step += step_count
        for index, run in list(active_runs.items()):
            run.progress.state, run.progress.metrics = _index_tree((states, metrics), index)
            try:
                run.trainer.finish_epoch(run.progress, step)
            except DivergedError as error:
                errors[index] = error
            if errors[index] or run.trainer.is_finished(run.progress, step):
                del active_runs[index]
    return errors
