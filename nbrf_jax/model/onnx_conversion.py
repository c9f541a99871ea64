"""Convert a jaxpr to an ONNX graph with jax2onnx.

jax2onnx monkey-patches JAX and Flax functions while it traces. The replacements have other
signatures and would remain in `jax.jit`'s caches. The model is therefore traced beforehand, and the
converter sees only an interpreter that binds the jaxpr's primitives.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
from jax import Array, lax
from jax.extend.core import Literal
from jax2onnx import to_onnx

from nbrf_jax.errors import InputError

OPSET_VERSION = 18
# For each primitive that only calls another jaxpr, the parameter that holds that jaxpr.
_CALL_PRIMITIVES = {
    "jit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
# For each pooling primitive, its binary reduction and its padding value.
_POOLING_PRIMITIVES = {"reduce_window_max": (lax.max, -np.inf), "reduce_window_sum": (lax.add, 0.0)}


def convert_jaxpr(
    closed_jaxpr: Any, input_name: str, output_names: Sequence[str]
) -> onnx.ModelProto:
    """Convert a traced function to ONNX.

    Args:
        closed_jaxpr: The result of `jax.make_jaxpr`, with one input, whose shape may be symbolic.
        input_name: The name of the graph's input.
        output_names: The names of the graph's outputs, in order.
    """
    try:
        proto = to_onnx(
            partial(_evaluate_jaxpr, closed_jaxpr),
            closed_jaxpr.in_avals,
            model_name="nbrf_jax",
            opset=OPSET_VERSION,
            input_names=[input_name],
            output_names=output_names,
        )
    except NotImplementedError as error:  # a custom backbone may contain any primitive
        raise InputError(
            f"jax2onnx cannot convert this model ({error}); export to .jaxexport"
        ) from error
    _remove_unused_initializers(proto.graph)
    return proto


def _remove_unused_initializers(graph: onnx.GraphProto) -> None:
    """Remove the constants about which ONNX Runtime would warn whenever it loads the file."""
    used_names = {value.name for value in graph.output} | set(_iterate_input_names(graph))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used_names:
            del graph.initializer[index]


def _iterate_input_names(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _iterate_input_names(attribute.g)  # a loop body's subgraph, or empty


def _evaluate_jaxpr(closed_jaxpr: Any, *arguments: Array) -> list[Array]:
    """Interpret a jaxpr, inlining calls and rewriting primitives that jax2onnx cannot convert."""
    jaxpr = closed_jaxpr.jaxpr
    values = dict(zip(jaxpr.constvars, closed_jaxpr.consts, strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def get_values(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        operands = get_values(equation.invars)
        if primitive.name in _CALL_PRIMITIVES:
            results = _evaluate_jaxpr(params[_CALL_PRIMITIVES[primitive.name]], *operands)
        elif primitive is lax.pad_p:
            results = [_pad_by_concatenation(*operands, **params)]
        elif primitive.name in _POOLING_PRIMITIVES and max(params["base_dilation"]) == 1:
            results = [_pool_by_slicing(*_POOLING_PRIMITIVES[primitive.name], operands[0], params)]
        else:
            result = primitive.bind(*operands, **params)
            results = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return get_values(jaxpr.outvars)


def _pad_by_concatenation(
    array: Array, fill_value: Any, padding_config: Sequence[tuple[int, ...]]
) -> Array:
    """Compute `lax.pad`, which jax2onnx 0.20 converts only for a static batch size."""
    if any(min(low, high) < 0 or interior for low, high, interior in padding_config):
        return lax.pad_p.bind(array, fill_value, padding_config=tuple(padding_config))
    for axis, (low, high, _) in enumerate(padding_config):
        shapes = [(*array.shape[:axis], size, *array.shape[axis + 1 :]) for size in (low, high)]
        before, after = (
            [lax.full(shape, fill_value, array.dtype)] if shape[axis] else [] for shape in shapes
        )
        array = lax.concatenate([*before, array, *after], axis)
    return array


def _pool_by_slicing(
    reduction: Callable[..., Array], fill_value: float, array: Array, params: dict[str, Any]
) -> Array:
    """Pool one axis at a time. jax2onnx's own translation has too many axes for ONNX Runtime."""
    array = _pad_by_concatenation(array, fill_value, [(*x, 0) for x in params["padding"]])
    window = (params[f"window_{name}"] for name in ("dimensions", "strides", "dilation"))
    for axis, (size, stride, dilation) in enumerate(zip(*window, strict=True)):
        if size > 1 or stride > 1:
            length = array.shape[axis] - dilation * (size - 1)
            starts = range(0, dilation * size, dilation)
            slices = [lax.slice_in_dim(array, x, x + length, stride, axis) for x in starts]
            array = reduce(reduction, slices)
    return array
