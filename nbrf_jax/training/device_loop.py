"""Compiled loops that run many steps per dispatch, over resident or streamed data."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpy import ndarray

from nbrf_jax import device
from nbrf_jax.data.summary import Summary
from nbrf_jax.errors import InputError
from nbrf_jax.noise import SOURCES_PER_MEAN
from nbrf_jax.training.forward import Batch
from nbrf_jax.training.steps import Learner, State, StepOutput

MAX_MEMORY_FRACTION = 0.6  # the rest is for the copies of the best weights and the checkpoint
BYTES_PER_BLOCK = 2**25


class DeviceDataset(NamedTuple):
    """A data set, or one block of it, on the device."""

    inputs: Array  # [count, *input_shape]
    labels: Array  # [count]
    outliers: Array | None  # [outliers, *input_shape], if they replace the noise
    offset: Array | None = None  # for a block, its start position in the epoch's order


class MetricAccumulator(NamedTuple):
    """Scalar sums over valid examples."""

    loss_sum: Any
    correct_count: Any
    row_count: Any

    @classmethod
    def create(cls) -> "MetricAccumulator":
        """Return an empty accumulator."""
        return cls(np.float32(0), np.int32(0), np.int32(0))

    def add(self, output: StepOutput) -> "MetricAccumulator":
        """Return the sums after the step that produced `output`."""
        is_example = output.mask & (output.labels >= 0)
        row_count = jnp.sum(is_example, dtype=jnp.int32)
        correct_count = jnp.sum(is_example & (output.best_class == output.labels), dtype=jnp.int32)
        loss_sum = output.loss * row_count.astype(jnp.float32)
        return MetricAccumulator(
            self.loss_sum + loss_sum, self.correct_count + correct_count, self.row_count + row_count
        )

    def compute_means(self) -> tuple[float, float]:
        """Return the mean loss and the accuracy. Blocks until the device has finished."""
        loss_sum, correct_count, row_count = jax.device_get(self)
        divisor = max(int(row_count), 1)
        return float(loss_sum) / divisor, int(correct_count) / divisor


Carry = tuple[State, MetricAccumulator]


def _derive_key(seed: Array, purpose: str) -> Array:
    # Called under jit, because each eager operation on a key would be compiled separately.
    return jax.random.fold_in(jax.random.key(seed), ("init", "train", "evaluate").index(purpose))


@partial(jax.jit, static_argnums=0)
def _init_state(learner: Learner, seed: Array, summary: Summary) -> State:
    return learner.init(_derive_key(seed, "init"), summary)


def _compute_batch_start(count: int, batch_size: int, batch_index: ArrayLike) -> Array:
    """Return the first position of a batch. Batch sizes differ by at most 1.

    Otherwise a last batch of one example would take a full step on a very noisy gradient.
    """
    size, remainder = divmod(count, math.ceil(count / batch_size))
    return jnp.minimum(batch_index, remainder) + batch_index * size


def _gather_batch(
    learner: Learner,
    batch_size: int,
    key: Array,
    data: DeviceDataset,
    indices: Array,
    batch_index: Array,
    pool_indices: Array,
) -> Batch:
    """Gather a padded batch of `indices`, and a noise pool from the shuffled `pool_indices`."""
    start, end = (
        _compute_batch_start(len(indices), batch_size, x) for x in (batch_index, batch_index + 1)
    )
    valid_row_count = end - start
    positions = jnp.minimum(start + jnp.arange(batch_size, dtype=jnp.int32), len(indices) - 1)
    if data.offset is None:
        rows = indices[positions]
    else:
        rows, pool_indices = positions - data.offset, jnp.arange(len(data.inputs), dtype=jnp.int32)
    batch = Batch(data.inputs[rows], data.labels[rows], valid_row_count)
    noise_row_count = learner.count_noise_rows(batch_size)
    if data.outliers is not None:
        sampled = jax.random.randint(key, (noise_row_count,), 0, len(data.outliers))
        return batch._replace(pool=data.outliers[sampled])
    # A window of shuffled indices is a sample without replacement. XLA removes an unused pool.
    pool_size = min(max(noise_row_count, batch_size, SOURCES_PER_MEAN), len(pool_indices))
    window_start = jax.random.randint(key, (), 0, len(pool_indices), jnp.int32)
    window = (window_start + jnp.arange(pool_size, dtype=jnp.int32)) % len(pool_indices)
    return batch._replace(pool=data.inputs[pool_indices[window]])


def _train_steps(
    learner: Learner,
    batch_size: int,
    step_count: Any,
    carry: Carry,
    seed: Array,
    data: DeviceDataset,
    order: Array,
) -> Carry:
    noise_key, pool_key = jax.random.split(_derive_key(seed, "train"))

    def train_batch(_: Array, carry: Carry) -> Carry:
        state, metrics = carry
        batch_index = state.step % math.ceil(len(order) / batch_size)
        step_key = jax.random.fold_in(pool_key, state.step)
        batch = _gather_batch(learner, batch_size, step_key, data, order, batch_index, order)
        state, output = learner.train_step(noise_key, state, batch)
        return learner.placement.constrain_replicated((state, metrics.add(output)))

    return lax.fori_loop(0, step_count, train_batch, carry)


_train_dynamic_length = jax.jit(_train_steps, static_argnums=(0, 1), donate_argnums=3)
_train_static_length = jax.jit(_train_steps, static_argnums=(0, 1, 2), donate_argnums=3)


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def _train_seeds(
    learner: Learner,
    batch_size: int,
    step_count: int,
    states: State,
    seeds: Array,
    data: DeviceDataset,
    orders: Array,
) -> Carry:
    def train_seed(state: State, seed: Array, order: Array) -> Carry:
        carry = (state, MetricAccumulator.create())
        return _train_steps(learner, batch_size, step_count, carry, seed, data, order)

    return jax.vmap(train_seed)(states, seeds, orders)


@partial(jax.jit, static_argnums=(0, 1))
def _evaluate_batches(
    learner: Learner,
    batch_size: int,
    seed: Array,
    state: State,
    data: DeviceDataset,
    indices: Array,
    pool_indices: Array,
) -> tuple[MetricAccumulator, StepOutput]:
    def evaluate_batch(metrics: MetricAccumulator, batch_index: Array) -> Any:
        batch_key = jax.random.fold_in(_derive_key(seed, "evaluate"), batch_index)
        noise_key, key = jax.random.split(batch_key)
        batch = _gather_batch(learner, batch_size, key, data, indices, batch_index, pool_indices)
        output = learner.eval_step(noise_key, state, batch)
        return learner.placement.constrain_replicated((metrics.add(output), output))

    batch_indices = jnp.arange(math.ceil(len(indices) / batch_size), dtype="int32")
    return lax.scan(evaluate_batch, MetricAccumulator.create(), batch_indices)


def _check_memory_usage(program: Any) -> None:
    """Reject a compiled program that does not fit. On a CPU, the OS would kill the process."""
    usage = program.memory_analysis()
    required_bytes = (
        usage.argument_size_in_bytes
        + usage.output_size_in_bytes
        + usage.temp_size_in_bytes
        - usage.alias_size_in_bytes
    )
    if required_bytes > MAX_MEMORY_FRACTION * (total_bytes := device.get_memory_bytes()):
        raise InputError(
            f"training requires over {required_bytes / 2**30:.1f} GiB, and the device has "
            f"{total_bytes / 2**30:.1f} GiB; reduce `hidden`, `batch_size` or `image_size`"
        )


@dataclass(eq=False)
class DeviceLoop:
    """The compiled programs of a run, over a data set that stays on the device."""

    learner: Learner
    batch_size: int
    inputs: ndarray  # [count, *input_shape]
    labels: ndarray  # [count], class indices
    outliers: ndarray | None = None  # [outliers, *input_shape]

    supports_vmap = True

    def __post_init__(self) -> None:
        self.labels = self.labels.astype(np.int32)
        self.placement = self.learner.placement
        self.compile_seconds = 0.0
        self._programs: dict[tuple[Any, ...], Callable[..., Any]] = {}

    @cached_property
    def data(self) -> DeviceDataset:
        return DeviceDataset(*self.placement.replicate((*self._get_resident_data(), self.outliers)))

    def init(self, seed: int, summary: Summary) -> State:
        """Return the initial state for `seed` and the training set's `summary`."""
        return self._run_program(_init_state, (self.learner,), (np.uint32(seed), summary), 0)

    def train(
        self, seed: int, state: State, metrics: MetricAccumulator, order: Array, step_count: int
    ) -> Carry:
        """Dispatch training steps without waiting for them.

        Args:
            seed: the run's seed.
            state: the current state, which is donated.
            metrics: the epoch's sums so far, which are donated.
            order: [count], the epoch's shuffled example indices.
            step_count: the number of steps.

        Returns:
            The new state and sums.
        """
        static: tuple[Any, ...] = (self.learner, self.batch_size)
        dynamic = ((state, metrics), np.uint32(seed), self.data, order)
        size = len(order)
        if self.learner.network.device_config.fixed_length_loop:
            return self._run_program(_train_static_length, (*static, step_count), dynamic, size)
        arguments = (np.int32(step_count), *dynamic)
        return self._run_program(_train_dynamic_length, static, arguments, size)

    def train_seeds(
        self, seeds: Sequence[int], states: State, orders: Array, step_count: int
    ) -> Carry:
        """Like `train`, from empty sums, for `states` and `orders` stacked along `seeds`."""
        learner = replace(self.learner, network=self.learner.network.to_vmappable())
        static = (learner, self.batch_size, step_count)
        dynamic = (states, np.array(seeds, np.uint32), self.data, orders)
        return self._run_program(_train_seeds, static, dynamic, orders.size)

    def evaluate(
        self, seed: int, state: State, indices: Array, pool_indices: Array
    ) -> tuple[MetricAccumulator, StepOutput]:
        """Evaluate a state.

        Args:
            seed: determines the noise.
            state: the state to evaluate.
            indices: [count], the examples.
            pool_indices: [pool], shuffled examples for the noise generator.

        Returns:
            The sums over all examples, and each batch's output, stacked.
        """
        static = (self.learner, self.batch_size)
        dynamic = (np.uint32(seed), state, self.data, indices, pool_indices)
        return self._run_program(_evaluate_batches, static, dynamic, len(indices))

    def _get_resident_data(self) -> tuple[ndarray, ndarray]:
        return self.inputs, self.labels

    def _run_program(
        self, jitted: Any, static: tuple[Any, ...], dynamic: tuple[Any, ...], index_count: int
    ) -> Any:
        signature = (jitted, static, index_count)
        if signature not in self._programs:
            start_time = time.perf_counter()
            program = jitted.lower(*static, *dynamic).compile()
            _check_memory_usage(program)
            self._programs[signature] = program
            self.compile_seconds += time.perf_counter() - start_time
        return self._programs[signature](*dynamic)


class StreamingLoop(DeviceLoop):
    """A `DeviceLoop` that keeps one block of the data on the device and prefetches the next.

    Its batches are the same, but the noise pool is sampled from the current block.
    """

    supports_vmap = False

    def __post_init__(self) -> None:
        super().__post_init__()
        batch_bytes = self.batch_size * self.inputs[0].nbytes
        self._steps_per_block = max(1, BYTES_PER_BLOCK // batch_bytes)
        self._executor = ThreadPoolExecutor(1)
        self._order: Array | None = None
        self._blocks: dict[int, Future[DeviceDataset]] = {}

    def train(
        self, seed: int, state: State, metrics: MetricAccumulator, order: Array, step_count: int
    ) -> Carry:
        steps_per_epoch = math.ceil(len(order) / self.batch_size)
        block_count = math.ceil(steps_per_epoch / self._steps_per_block)
        step = int(state.step) % steps_per_epoch
        end_step = step + step_count
        while step < end_step:
            block_index = step // self._steps_per_block
            self.data = self._get_block(order, block_index, block_count)
            count = min(end_step, (block_index + 1) * self._steps_per_block) - step
            carry = super().train(seed, state, metrics, order, count)
            state, metrics = jax.block_until_ready(carry)
            step += count
        return state, metrics

    def evaluate(
        self, seed: int, state: State, indices: Array, pool_indices: Array
    ) -> tuple[MetricAccumulator, StepOutput]:
        results, block_size = [], self._steps_per_block * self.batch_size
        for start in range(0, len(indices), block_size):
            block_indices = np.asarray(indices)[start : start + block_size]
            self.data = self._load_block(block_indices, None)
            positions = self.placement.replicate(np.arange(len(block_indices), dtype=np.int32))
            results.append(jax.device_get(super().evaluate(seed, state, positions, positions)))
        block_metrics, outputs = zip(*results, strict=True)
        metrics = jax.tree.map(lambda *sums: sum(sums), *block_metrics)
        return metrics, jax.tree.map(lambda *arrays: np.concatenate(arrays), *outputs)

    def _get_resident_data(self) -> tuple[ndarray, ndarray]:
        return self.inputs[:0], self.labels[:0]

    def _get_block(self, order: Array, block_index: int, block_count: int) -> DeviceDataset:
        if order is not self._order:
            self._order, self._blocks = order, {}
        self._blocks.pop(block_index - 1, None)
        block_size = min(self._steps_per_block * self.batch_size, len(order))
        for index in range(block_index, min(block_index + 2, block_count)):
            if index not in self._blocks:
                first_step = index * self._steps_per_block
                start = int(_compute_batch_start(len(order), self.batch_size, first_step))
                indices = np.asarray(order)[(start + np.arange(block_size)) % len(order)]
                future = self._executor.submit(self._load_block, indices, np.int32(start))
                self._blocks[index] = future
        return self._blocks[block_index].result()

    def _load_block(self, indices: ndarray, offset: np.int32 | None) -> DeviceDataset:
        arrays = (self.inputs[indices], self.labels[indices], offset)
        inputs, labels, device_offset = self.placement.replicate(arrays)
        return DeviceDataset(inputs, labels, self.data.outliers, device_offset)
