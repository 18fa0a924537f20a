"""A GPU tensor is given to something that works only on the CPU."""

from __future__ import annotations

import ast
import re

from drygpu.idioms import DEVICE_WORDS
from drygpu.lint.flow.events import Call
from drygpu.lint.flow.library import LOADER
from drygpu.lint.flow.objects import Checkpoint, Loader
from drygpu.lint.flow.placed import GUESS, SURE, Tensor, tensors_in
from drygpu.lint.flow.values import Value, constant
from drygpu.lint.questions import is_guarded_by
from drygpu.lint.repairs import is_always_tensor, wrap
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode, last_name

_PACK = "torch.nn.utils.rnn.pack_padded_sequence"
_SET_STATE = ("torch.set_rng_state", "torch.random.set_rng_state", "torch.cuda.set_rng_state")
_NUMPY_READS_NO_DATA = ("shape", "ndim", "size", "isscalar", "result_type")


class MustBeOnCpu(Rule):
    kind = "must-be-on-cpu"
    calls = (".numpy", ".pin_memory", "numpy.*", "sklearn.*", "matplotlib.*", LOADER, _PACK, *_SET_STATE)
    examples = (
        Faulty(
            """
            scores = nn.Linear(4, 2).cuda()(torch.ones(3, 4).cuda())
            print(scores.detach().numpy())  # <-
            """,
            fixed="scores.detach().cpu().numpy()",
        ),
        Faulty(
            """
            words, lengths = torch.ones(3, 2, 4).cuda(), torch.tensor([3, 2]).cuda()
            nn.utils.rnn.pack_padded_sequence(words, lengths)  # <-
            """,
            fixed="pack_padded_sequence(words, lengths.cpu())",
        ),
        Faulty("DataLoader(TensorDataset(torch.ones(8, 4).cuda()), pin_memory=True)  # <-"),
        Faulty(
            """
            def resume(path, device):
                torch.set_rng_state(torch.load(path, map_location=device)["rng"])  # <-
            """
        ),
        Clean(
            """
            import numpy as np

            scores = torch.ones(3, 4).cuda()
            print(scores.numpy(force=True), np.mean(scores.cpu().numpy()), np.zeros(scores.shape), scores.tolist())
            """
        ),
    )

    def on_call(self, call: Call) -> None:
        last = call.name.rpartition(".")[2]
        if call.name == LOADER:
            self._loader(call)
        elif call.name in (".numpy", ".pin_memory"):
            if "force" not in call.kwargs:
                mendable = last == "numpy" and not _is_written_to(call.site)
                self._check(call, call.receiver, call.subject.node, f"{last}()", mendable)
        elif last == "pack_padded_sequence":
            self._check(call, call.get(1, "lengths"), call.node_of(1, "lengths"), "pack_padded_sequence's lengths")
        elif last == "set_rng_state":
            self._check(call, call.get(0, "new_state"), call.node_of(0, "new_state"), "a generator's state")
        elif last not in _NUMPY_READS_NO_DATA:
            for number, value in enumerate(call.args):
                for tensor in tensors_in(value):
                    if tensor.evidence == SURE and (tensor.dims or tensor is not value or last in ("array", "asarray")):
                        self._check(call, tensor, call.node_of(number), call.name.partition(".")[0], mendable=False)

    def _check(self, call: Call, value: Value | None, node: ast.expr | None, user: str, mendable: bool = True) -> None:
        placed: SourceNode | None
        if isinstance(value, Checkpoint):
            device, placed = value.onto, value.site
        elif isinstance(value, Tensor) and (value.evidence > GUESS or call.name == ".numpy"):
            device, placed = value.device, value.placed_at
        else:
            return
        if not (node and device and device.is_gpu) or device.is_borrowed:
            return
        if is_guarded_by(call.site, f"cpu|{DEVICE_WORDS}"):
            return
        subject = call.site.at(node)
        is_atom = isinstance(node, (ast.Name, ast.Attribute, ast.Call, ast.Subscript)) or node is call.subject.node
        # On a tensor that is on the CPU already, `.cpu()` does nothing.
        is_harmless = call.name.endswith("set_rng_state") or is_always_tensor(subject, value)
        self.report(
            call.site,
            f"{subject.brief} is on {device}, but {user} needs the CPU.",
            "Add .cpu().",
            crash=call.site,
            related={"it gets its device here": placed if placed and placed.node.lineno != node.lineno else None},
            group=placed,
            repair=wrap(subject, "{it}.cpu()") if mendable and is_atom and is_harmless else None,
        )

    def _loader(self, call: Call) -> None:
        if constant(call.kwargs.get("pin_memory")) is True and isinstance(call.result, Loader):
            for tensor in tensors_in(call.result.sample):
                if tensor.on_gpu and tensor.origin:
                    self.report(
                        call.site,
                        f"pin_memory=True needs batches on the CPU, but this data is already on {tensor.device}.",
                        "Keep the data set on the CPU, or drop pin_memory.",
                        related={"it gets its device here": tensor.origin.site},
                    )


def _is_written_to(array: SourceNode) -> bool:
    """Whether the program changes the tensor through its array, which a copy on the CPU would silently not do."""
    parent = array.ancestors()[0]
    if isinstance(parent, ast.Assign):
        return last_name(parent.targets[0]) in array.function().cached(_changed_in_place)
    return isinstance(getattr(parent, "ctx", None), ast.Store) or getattr(parent, "attr", "") in ("fill", "sort")


def _changed_in_place(function: SourceNode) -> set[str]:
    return set(re.findall(r"(\w+)(?:\[.*\] *=(?!=)|(?:\[.*\])? *[-+*/]=|\.(?:fill|sort)\()", function.lines))
