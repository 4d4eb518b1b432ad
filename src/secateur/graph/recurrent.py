"""An LSTM, GRU or plain RNN as the parts that a tape can tell apart. The model itself keeps its fused call.

For each layer and direction, the input's projection is a linear layer like any other. `recurrence` runs the
steps. `feedback` changes nothing, and shows the hidden states as the input of the recurrent weights.
"""

from collections.abc import Callable
from typing import Any

import torch

from secateur.graph.tape import aten

_FUSED = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
_LIBRARY = torch.library.Library("secateur", "DEF")


def _operator(schema: str) -> Callable[[Callable[..., Any]], Any]:
    def defined(function: Callable[..., Any]) -> Any:
        _LIBRARY.define(function.__name__ + schema)
        _LIBRARY.impl(function.__name__, function, "CompositeImplicitAutograd")
        return getattr(torch.ops.secateur, function.__name__).default

    return defined


@_operator(
    "(Tensor gates, Tensor weight, Tensor? bias, Tensor[] state, int index, str kind, bool reverse, "
    "bool batch_first) -> (Tensor, Tensor, Tensor)"
)
def recurrence(
    gates: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    state: list[torch.Tensor],
    index: int,
    kind: str,
    reverse: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    """Every step's hidden state, the last one, and the last cell."""
    start, time = [x[index : index + 1] for x in state], [int(batch_first)] * reverse
    weights = [torch.eye(len(weight)).to(weight), weight, *([] if bias is None else [0 * bias, bias])]
    training = torch.is_grad_enabled()  # cuDNN keeps what backward needs only then
    output, *ends = getattr(aten, kind).input(
        gates.flip(time),
        start if kind == "lstm" else start[0],
        weights,
        bias is not None,
        1,
        0.0,
        training,
        False,
        batch_first,
    )
    return output.flip(time), ends[0][0].clone(), ends[-1][0].clone()


@_operator("(Tensor input, Tensor weight) -> Tensor")
def feedback(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """It has no bias, because a constant handed on to one would be wrong for the first step's zeros."""
    return input.clone()


@_operator("(Tensor output, Tensor[] hidden, Tensor[] cells) -> (Tensor, Tensor, Tensor)")
def final_states(
    output: torch.Tensor, hidden: list[torch.Tensor], cells: list[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    return output.clone(), torch.stack(hidden), torch.stack(cells)


def has_parts(func: Any, arguments: dict[str, Any]) -> bool:
    if func not in _FUSED:
        return False
    count = arguments["num_layers"] * (1 + arguments["bidirectional"]) * (2 + 2 * arguments["has_biases"])
    return len(arguments["params"]) == count and arguments["params"][1].shape[1] > 1


def in_parts(
    run: Callable[..., Any],
    kind: str,
    *,
    input: torch.Tensor,
    hx: Any,
    params: list[torch.Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    """What the fused call gives. `run` calls an operator."""
    x, state, each = input, list(hx) if kind == "lstm" else [hx], 2 + 2 * has_biases
    hidden, cells = list[torch.Tensor](), list[torch.Tensor]()
    for layer in range(num_layers):
        x, outputs = run(aten.dropout.default, x, dropout, train) if layer else x, []
        for reverse in (False, True)[: 1 + bidirectional]:
            inward, back, in_bias, back_bias, *_ = *params[each * len(hidden) :][:each], None, None
            gates = run(aten.linear.default, x, inward, in_bias)
            steps, last, cell = run(
                recurrence, gates, back, back_bias, state, len(hidden), kind, reverse, batch_first
            )
            outputs.append(run(feedback, steps, back))
            hidden.append(last)
            cells.append(cell)
        x = run(aten.cat.default, outputs, -1)
    return run(final_states, x, hidden, cells)[: 1 + len(state)]
