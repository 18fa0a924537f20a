"""cuDNN keeps nothing for the backward pass of an RNN that ran in eval mode."""

from __future__ import annotations

import ast

from drygpu.diagnose.failure import Failure
from drygpu.diagnose.reporting import located
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding


def explain(failure: Failure) -> Finding | None:
    if "_cudnn_rnn_backward' is not implemented" in failure.headline:
        message = "cuDNN's RNNs have no second derivative, and this backward pass needs one."
        fix = "Run the RNN's forward pass under `torch.backends.cudnn.flags(enabled=False)`."
        flow = Flow(failure)
        asking = (node for node in flow.upstream(flow.crash) if syntax.keyword(node, "create_graph"))
        cause, listed = syntax.sole(asking, "this asks for a second derivative")
        return failure.finding("rnn-backward-in-eval", message, cause, fix, listed)
    if "RNN backward can only be called in training mode" not in failure.headline:
        return None
    layers = [value for value in failure.objects if value.is_a("RNNBase")]
    resting = [layer for layer in layers if layer.scalar("training") is False]
    # Prefer the RNNs that the loss was computed with. If the model has been freed, the recorded lines must do.
    flow = Flow(failure)
    called = (flow.value(node.func) for node in flow.upstream(flow.crash) if isinstance(node, ast.Call))
    resting = [layer for model in called if model for layer in model.modules() if layer in resting] or resting
    lines = [layer.history.mode for layer in resting] or failure.snapshot.switches.get("rnn eval", [])
    site, listed = syntax.sole(filter(None, map(located, lines)), "this puts an RNN in eval mode")
    message = (
        f"The {(resting or layers)[0].type if layers else 'RNN'} ran in eval mode, "
        "in which cuDNN cannot compute its gradient."
    )
    fix = (
        "Call `.train()` before the forward pass. For gradients in eval mode, "
        "use `torch.backends.cudnn.flags(enabled=False)`."
    )
    return failure.finding(
        "rnn-backward-in-eval", message + (" It is left in that mode here." if site else ""), site, fix, listed
    )
