"""The gradients of a whole batch, from those of each rank's part of it."""

from __future__ import annotations

from collections.abc import Sequence

from dfdx_py.distributed.buckets import buckets, checksum, fingerprint
from dfdx_py.distributed.messages import Job, require_same
from dfdx_py.distributed.ranks import world
from dfdx_py.distributed.replicas import checked_model, copy_first, require_same_model
from dfdx_py.errors import DTypeError
from dfdx_py.kernels.array import Array, dense
from dfdx_py.kernels.composed import basics
from dfdx_py.kernels.formulas import elementwise
from dfdx_py.kernels.numpy.device import NumpyCpu
from dfdx_py.kernels.numpy.memory import view
from dfdx_py.nn.base import BaseModule
from dfdx_py.tensor import Tensor, checks
from dfdx_py.tensor.gradients import Gradients
from dfdx_py.tensor.graph import Node


def average(grads: Gradients, model: BaseModule, count: float) -> Gradients:
    """The mean over the ranks of the gradients of `model`'s parameters, the same on every rank.

    `count` is the weight of this rank: how many samples its loss is the mean of. At 0, its
    gradients are not read. A gradient that only some ranks have counts as zero on the others.
    Halves are averaged in f32, and reach an optimizer unrounded. The result is not traced, and
    leaves out the gradients of anything else. The means also replace the gradients in `grads`,
    and every rank takes the saved buffers of rank 0.
    """
    if not isinstance(grads, Gradients):
        raise DTypeError(
            f"average: needs what loss.backward() returns, got {type(grads).__name__}."
        )
    parameters = list(checked_model("average", model).parameters())
    count = checks.number("average", "count", count, 0)
    trained = {x._node: x for x in parameters if x._node is not None}
    own = {node: grads._by_node[node] for node in trained if node in grads._by_node}
    job = world()
    if not isinstance(job, Job):
        return _stored(grads, {node: _alone(grad, count) for node, grad in own.items()})

    buffers = [buffer for buffer in model.buffers() if buffer._persistent]
    answer = fingerprint([*parameters, *buffers]), count, [node in own for node in trained]
    models, counts, reached = zip(*job.roll_call("average", answer), strict=True)
    require_same_model("average", models)
    if models[0] not in job.compared_models:
        advice = "Call distributed.broadcast(model) before training."
        require_same("average", "weights", job.roll_call("average", checksum(parameters)), advice)
        job.compared_models.add(models[0])
    total = sum(counts)
    # A mean over no samples is 0, and still a gradient.
    counted = [each for each, weight in zip(reached, counts, strict=True) if weight or not total]
    nodes = [node for node, *flags in zip(trained, *counted, strict=True) if any(flags)]
    means: dict[Node, Tensor] = {}
    with job.transfer():
        for bucket in buckets([trained[node] for node in nodes], lambda x: x.dtype.compute):
            chosen = [nodes[place] for place in bucket]
            terms = [(trained[node], own.get(node) if count else None) for node in chosen]
            means.update(zip(chosen, _summed(job, terms, count / (total or 1)), strict=True))
        copy_first(job, buffers)
    return _stored(grads, means)


def _stored(grads: Gradients, means: dict[Node, Tensor]) -> Gradients:
    grads._by_node.update(means)
    return Gradients()._with(means)


def _alone(grad: Tensor, count: float) -> Tensor:
    device = grad._device
    array = grad._array if count else basics.full(device, dense(grad.shape, grad.dtype), 0)
    return Tensor(array, device)


def _summed(job: Job, terms: Sequence[tuple[Tensor, Tensor | None]], share: float) -> list[Tensor]:
    """For each parameter and its gradient here, the sum over the ranks of gradient times share."""
    parameters = [parameter for parameter, _ in terms]
    device, wide = parameters[0]._device, parameters[0].dtype.compute
    flat = device.empty(dense((sum(x.size for x in parameters),), wide))
    for (_, grad), part in zip(terms, _parts(flat, parameters), strict=True):
        if grad is None:
            basics.write(device, 0.0, part)
        else:  # Scaled before the sum, which then overflows only if the mean does.
            device.map_into(elementwise.multiply, (grad._array, share), wide, (part,))
    if isinstance(device, NumpyCpu):
        job.add_up(view(flat))
    else:
        job.add_up(values := device.to_numpy(flat).copy())
        flat = device.from_numpy(values)
    return [Tensor(part, device) for part in _parts(flat, parameters)]


def _parts(flat: Array, parameters: Sequence[Tensor]) -> list[Array]:
    parts, start = [], 0
    for x in parameters:
        parts.append(flat.view(x.shape, dense(x.shape, flat.dtype).strides, start))
        start += x.size
    return parts
