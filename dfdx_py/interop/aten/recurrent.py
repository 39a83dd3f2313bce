"""RNN, GRU and LSTM layers, and their cells."""

from __future__ import annotations

from typing import Any

import dfdx_py as dx
from dfdx_py.interop.aten.registry import TRANSLATIONS, Translation, aten, on_floats
from dfdx_py.tensor import Tensor
from dfdx_py.tensor.ops.recurrence import recur


def _layers(name: str, kind: str) -> Translation:
    def run(
        x: Tensor,
        first: Tensor | list[Tensor],
        flat: list[Tensor],
        has_biases: bool,
        depth: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Tensor, ...]:
        first = first if isinstance(first, list) else [first]
        x, directions = x.swapaxes(0, 1) if batch_first else x, 1 + bidirectional
        count = len(flat) // (depth * directions)
        last: list[list[Tensor]] = []
        for layer in range(depth):
            x = TRANSLATIONS["aten.dropout"](x, dropout, train) if layer else x
            outputs = []
            for backwards in (False, True)[:directions]:
                given: list[Any] = flat[len(last) * count :][:count]
                weights = [*given[:2], *[None, None] * (not has_biases), *given[2:], None][:5]
                states = [state[len(last)] for state in first]
                output, states = recur(x, states, weights, name=name, kind=kind, reverse=backwards)
                outputs.append(output)
                last.append(states)
            x = dx.concat(outputs, -1)
        return x.swapaxes(0, 1) if batch_first else x, *map(dx.stack, zip(*last, strict=True))

    return run


def _cell(name: str, kind: str) -> Translation:
    def run(x: Tensor, state: Tensor | list[Tensor], *weights: Tensor | None) -> Any:
        states = state if isinstance(state, list) else [state]
        _, new = recur(x[None], states, [*weights, None], name=name, kind=kind)
        return new if isinstance(state, list) else new[0]

    return run


def _recurrent(*arguments: Any) -> Any:
    """The op that a capture records for any whole layer, with the layer's name last."""
    return TRANSLATIONS[f"aten.{arguments[-1]}.input"](*arguments[:-1])


TRANSLATIONS["dfdx_py.recurrent"] = _recurrent
for _name, _kind in {"lstm": "lstm", "gru": "gru", "rnn_tanh": "tanh", "rnn_relu": "relu"}.items():
    aten(f"{_name}.input")(on_floats(_layers(_name, _kind)))
    aten(f"{_name}_cell")(on_floats(_cell(f"{_name}_cell", _kind)))
