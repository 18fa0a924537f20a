"""The global rank is used as the index of a GPU, which works only on the first node."""

from __future__ import annotations

import ast
import re

from drygpu.diagnose.failure import Failure
from drygpu.diagnose.hangs.rank_dependence import is_global_rank
from drygpu.diagnose.source.flow import Flow
from drygpu.diagnose.source.syntax import header, text, where
from drygpu.findings import Finding


def explain(failure: Failure) -> Finding | None:
    snapshot = failure.snapshot
    if not re.search("invalid device ordinal|Invalid device id", failure.message):
        return None
    if not failure.node and snapshot.visible is None:
        return None  # on one machine the global rank is the local one, and there are simply too many ranks
    flow, node = Flow(failure.sources), failure.sources.at(failure.crash_site)
    roots = header(node) if isinstance(node, ast.stmt) else [node]

    def keeps_index(each: ast.AST) -> bool:
        return not isinstance(each, ast.BinOp) or not isinstance(each.op, ast.Mod | ast.Sub)

    use = next((each for each in flow.upstream(*roots, through=keeps_index) if is_global_rank(each)), None)
    if use is None:
        return None
    message = (
        f"`{text(use)}` counts the ranks of every node, but each node numbers its GPUs from 0, and this process sees "
        f"{snapshot.gpus}. As a device index it works on the first node alone."
    )
    fix = "Use the local rank as the device index: int(os.environ['LOCAL_RANK'])."
    fix += " Where each process is shown one GPU, use 0." if snapshot.gpus == 1 else ""
    return failure.finding("global-rank-as-device", message, where(use), fix)
