"""The fused LSTM and GRU cells, which nn.LSTMCell and nn.GRUCell switch to on CUDA."""

from __future__ import annotations

import torch
from torch import Tensor

from drygpu.machine.kernels.registry import substitute
from drygpu.machine.rules.dtypes import wrong_scalar_type


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _check_dtypes(*tensors: Tensor | None) -> None:
    first, *rest = (tensor.dtype for tensor in tensors if tensor is not None)
    if other := next((dtype for dtype in rest if dtype != first), None):
        raise RuntimeError(wrong_scalar_type(first, other))


@substitute("_thnn_fused_lstm_cell")
def _lstm(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    _check_dtypes(from_input, from_hidden, cell, input_bias, hidden_bias)
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    take, forget, candidate, show = gates.chunk(4, 1)
    new_cell = forget.sigmoid_() * cell + take.sigmoid_() * candidate.tanh_()
    return show.sigmoid_() * new_cell.tanh(), new_cell, gates


@substitute("_thnn_fused_lstm_cell_backward_impl")
def _lstm_backward(
    grad_hidden: Tensor | None, grad_cell: Tensor | None, cell: Tensor, new_cell: Tensor, gates: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    take, forget, candidate, show = gates.chunk(4, 1)
    squashed = new_cell.tanh()
    grad_hidden = torch.zeros_like(cell) if grad_hidden is None else grad_hidden
    grad_cell = _biased(grad_hidden * show * (1 - squashed.square()), grad_cell)
    grad_gates = torch.cat(
        [
            grad_cell * candidate * take * (1 - take),
            grad_cell * cell * forget * (1 - forget),
            grad_cell * take * (1 - candidate.square()),
            grad_hidden * squashed * show * (1 - show),
        ],
        1,
    )
    return grad_gates, grad_cell * forget, grad_gates.sum(0) if has_bias else None


@substitute("_thnn_fused_gru_cell")
def _gru(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    _check_dtypes(from_input, from_hidden, hidden, input_bias, hidden_bias)
    input_reset, input_update, input_new = _biased(from_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, update = (input_reset + hidden_reset).sigmoid(), (input_update + hidden_update).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + update * (hidden - new), torch.cat([reset, update, new, hidden, hidden_new], 1)


@substitute("_thnn_fused_gru_cell_backward")
def _gru_backward(grad: Tensor, saved: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, update, new, hidden, hidden_new = saved.chunk(5, 1)
    grad_new = grad * (1 - update) * (1 - new.square())
    grad_reset = grad_new * hidden_new * reset * (1 - reset)
    grad_update = grad * (hidden - new) * update * (1 - update)
    grad_input = torch.cat([grad_reset, grad_update, grad_new], 1)
    grad_hidden = torch.cat([grad_reset, grad_update, grad_new * reset], 1)
    biases = (grad_input.sum(0), grad_hidden.sum(0)) if has_bias else (None, None)
    return grad_input, grad_hidden, grad * update, *biases
