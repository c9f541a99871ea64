"""The pure functions of training: initialization, the training step and the evaluation step."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from nbrf_jax.data.summary import Summary
from nbrf_jax.model.network import Network, Tree, Weights
from nbrf_jax.noise import Moments, Noise, augment
from nbrf_jax.noise.transforms import DEFAULT_STRETCH
from nbrf_jax.training.forward import Batch, ForwardOutput, build_targets, run_forward_pass
from nbrf_jax.training.sharding import Placement

WARMUP_FRACTION = 0.15


class State(NamedTuple):
    """The training state."""

    step: Array  # []
    weights: Weights
    optimizer: optax.OptState
    moments: Moments
    class_shares: Array  # [classes], each class's fraction of the training set


class StepOutput(NamedTuple):
    """A step's diagnostics. Arrays cover the batch rows followed by the noise rows."""

    loss: Array  # [], per valid example
    labels: Array  # -1 for noise
    mask: Array  # false for padding
    best_class: Array
    score: Array


@dataclass(frozen=True)
class Learner:
    """A network and its training hyperparameters. It holds no arrays, so it can be jitted."""

    network: Network
    noise: Noise | None = None
    learning_rate: float = 1e-3
    noise_ratio: float = 1.0  # noise rows per example
    double_softmax: bool = False
    noise_gradient: bool = False  # whether feature noise passes a gradient to the backbone
    matmul_precision: str = "default"  # "highest" disables TF32 on a GPU
    augment: float = 0.0  # the fraction of training images that are shifted and stretched
    stretch: float = DEFAULT_STRETCH
    weight_decay: float = 0.0
    cycle_steps: int | None = None  # the length of a one-cycle schedule; None for a constant rate
    dropout: float = 0.0  # of the heads' hidden units
    frozen_params: tuple[str, ...] = ()  # names of backbone parameters that are not trained
    placement: Placement = field(default_factory=Placement)

    @property
    def optimizer(self) -> optax.GradientTransformation:
        if self.cycle_steps is None and not self.weight_decay:
            return optax.adam(self.learning_rate)
        schedule, mask = self.compute_learning_rate, self._build_decay_mask
        return optax.adamw(schedule, b2=0.99, weight_decay=self.weight_decay, mask=mask)

    def compute_learning_rate(self, step: ArrayLike) -> ArrayLike:
        """Return the learning rate of the zero-based `step`."""
        if self.cycle_steps is None:
            return self.learning_rate
        progress = (jnp.asarray(step, jnp.float32) + 0.5) / self.cycle_steps
        factor = jnp.minimum(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))
        return self.learning_rate * factor.clip(0)

    def count_noise_rows(self, batch_size: int) -> int:
        """Return the number of noise rows that are appended to `batch_size` examples."""
        if self.noise is None or not self.noise_ratio:
            return 0
        return max(1, round(self.noise_ratio * batch_size))

    def init(self, key: Array, summary: Summary) -> State:
        """Return the initial state, from the PRNG `key` and the training set's `summary`."""
        weights = self.network.init(key)
        # Running statistics that start at 0 and 1 would be inaccurate for a small set's first
        # epochs.
        mean, variance = jnp.asarray(summary.mean), jnp.asarray(summary.variance)
        if "norm" in weights.batch_stats:
            weights.batch_stats["norm"] = {"mean": mean, "variance": variance}
        moments = Moments(mean.mean(), variance.mean() + mean.var(), jnp.float32(0))
        optimizer = self.optimizer.init(weights.params)
        return State(jnp.int32(0), weights, optimizer, moments, jnp.asarray(summary.class_shares))

    def train_step(self, key: Array, state: State, batch: Batch) -> tuple[State, StepOutput]:
        """Take one Adam step.

        Args:
            key: a PRNG key. `state.step` is folded into it, so one key serves a whole run.
            state: the current state.
            batch: the examples.

        Returns:
            The next state, and the step's diagnostics.
        """
        gradients, (output, forward) = self.compute_gradients(key, state, batch)
        params, optimizer = self.apply_gradients(state, gradients)
        step_size = 1 - self.network.backbone_spec.statistics_momentum
        batch_stats = optax.incremental_update(
            forward.batch_stats, state.weights.batch_stats, step_size
        )
        weights = Weights(params, batch_stats)
        next_state = State(state.step + 1, weights, optimizer, forward.moments, state.class_shares)
        return next_state, output

    def compute_gradients(
        self, key: Array, state: State, batch: Batch
    ) -> tuple[Tree, tuple[StepOutput, ForwardOutput]]:
        """Return the gradients of `train_step` for the same arguments, and the forward outputs."""
        step_key = jax.random.fold_in(key, state.step)
        if self.augment:
            step_key, augment_key = jax.random.split(step_key)
            inputs = augment(augment_key, batch.inputs, self.augment, self.stretch)
            batch = batch._replace(inputs=inputs)

        def compute_loss(params: Tree) -> tuple[Array, tuple[StepOutput, ForwardOutput]]:
            frozen = {name: params["backbone"][name] for name in self.frozen_params}
            backbone = params["backbone"] | jax.lax.stop_gradient(frozen)
            weights = state.weights._replace(params=params | {"backbone": backbone})
            outputs = self._evaluate_batch(step_key, state._replace(weights=weights), batch, True)
            return outputs[0].loss, outputs

        with jax.default_matmul_precision(self.matmul_precision):
            return jax.grad(compute_loss, has_aux=True)(state.weights.params)

    def apply_gradients(self, state: State, gradients: Tree) -> tuple[Tree, optax.OptState]:
        """Return the parameters and optimizer state of `state` after applying `gradients`."""
        params = state.weights.params
        # Optax raises a float to an integer power, which strict dtype promotion forbids.
        with jax.numpy_dtype_promotion("standard"):
            updates, optimizer = self.optimizer.update(gradients, state.optimizer, params)
        return optax.apply_updates(params, updates), optimizer

    def eval_step(self, key: Array, state: State, batch: Batch) -> StepOutput:
        """Evaluate `state` on `batch` with running statistics. `key` alone determines the noise."""
        with jax.default_matmul_precision(self.matmul_precision):
            return self._evaluate_batch(key, state, batch, False)[0]

    def _build_decay_mask(self, params: Tree) -> Tree:
        def is_decayed(key_path: tuple[Any, ...], _: Array) -> bool:
            name = key_path[-1].key
            return name.endswith("kernel") and name not in self.frozen_params

        return jax.tree.map_with_path(is_decayed, params)

    def _evaluate_batch(
        self, key: Array, state: State, batch: Batch, training: bool
    ) -> tuple[StepOutput, ForwardOutput]:
        noise_row_count = self.count_noise_rows(len(batch.labels))
        forward = run_forward_pass(
            self.network,
            self.noise,
            key,
            state.weights,
            state.moments,
            batch,
            noise_row_count,
            training,
            self.dropout,
            self.noise_gradient,
            self.placement.shard_rows,
        )
        labels, mask = build_targets(batch, noise_row_count)
        logits = jax.nn.softmax(forward.logits) if self.double_softmax else forward.logits
        loss = self.network.head.loss(logits, labels, class_shares=state.class_shares, mask=mask)
        scores = self.network.head.score(jax.lax.stop_gradient(forward.logits))
        return StepOutput(loss, labels, mask, scores.argmax(1), scores.max(1)), forward
