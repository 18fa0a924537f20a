"""A wrapper's `state_dict` has "module." before every key, and the plain model's has not."""

from __future__ import annotations

from drygpu.lint.flow.events import Call
from drygpu.lint.flow.modules import PLAIN_WRAPPERS
from drygpu.lint.flow.objects import Checkpoint, StateDict
from drygpu.lint.flow.placed import Module
from drygpu.lint.flow.values import UNKNOWN, leaves
from drygpu.lint.questions import handles_both_cases
from drygpu.lint.repairs import is_seen_to_crash, wrap
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode

_HANDLES_PREFIX = r"""["'^]module\\?\.|\[7:\]|consume_prefix|\bload_state\("""


class WrapperPrefix(Rule):
    kind = "wrapper-prefix"
    calls = ("torch.save", ".load_state_dict")
    examples = (
        Faulty(
            """
            model = nn.DataParallel(nn.Linear(4, 2).cuda())
            torch.save({"model": model.state_dict()}, "model.pt")  # <-
            nn.Linear(4, 2).load_state_dict(torch.load("model.pt")["model"])
            """,
            fixed="model.module.state_dict()",
        ),
        Faulty(
            """
            net = nn.Linear(4, 2).cuda()
            torch.save(net.state_dict(), "model.pt")
            nn.DataParallel(net).load_state_dict(torch.load("model.pt"))  # <-
            """
        ),
        Clean(
            """
            model = nn.DataParallel(nn.Linear(4, 2).cuda())
            torch.save(model.state_dict(), "model.pt")
            model.load_state_dict(torch.load("model.pt"))
            """
        ),
        Clean(
            """
            def save(net, parallel):
                model = nn.DataParallel(net) if parallel else net
                torch.save((model.module if parallel else model).state_dict(), "model.pt")
            """
        ),
    )

    def start(self) -> None:
        self._saved: list[StateDict] = []
        self._reloaded = False

    def on_call(self, call: Call) -> None:
        given = call.get(0, "obj", "state_dict") or UNKNOWN
        if call.name == "torch.save":
            self._saved += [leaf for leaf in leaves(given) if isinstance(leaf, StateDict) and _adds_prefix(leaf.module)]
            return
        state, target = given.saved if isinstance(given, Checkpoint) else given, call.receiver
        if not isinstance(target, Module):
            return
        if isinstance(state, StateDict) and not call.site.source.mentions(_HANDLES_PREFIX):
            source = state.module
            if _adds_prefix(source) and not (target.inner or (target.opaque and not target.weighted)):
                self._report_saving(state, call.site)
            elif _adds_prefix(target) and not (source.inner or source.opaque or handles_both_cases(call.site)):
                self.report(
                    call.site,
                    f'{target.name} expects "module." before every key, but these weights come from the plain model.',
                    f"Load them into {call.subject.brief}.module, or use drygpu.load_state(model, checkpoint).",
                    crash=call.site,
                    related={"the weights are taken here": state.site},
                )
        self._reloaded = self._reloaded or target.inner is not None or target.opaque

    def on_finish(self) -> None:
        for state in () if self._reloaded else self._saved:
            source = state.site.source
            loads_elsewhere = source.mentions("load_state_dict") and not source.mentions(r"\.module\.load_")
            if not (source.mentions(_HANDLES_PREFIX) or loads_elsewhere):
                self._report_saving(state, None)

    def _report_saving(self, state: StateDict, crash: SourceNode | None) -> None:
        wrapper, subject = state.module, state.site.node.func.value
        if handles_both_cases(state.site):
            return
        mendable = crash and is_seen_to_crash(self.it, crash, wrapper.site, state.site) and not self._reloaded
        self.report(
            state.site,
            f"{state.site.brief} is {wrapper.name}'s, so every key starts with \"module.\", unlike the model's.",
            "Save the state of model.module, or of drygpu.unwrap(model).",
            crash=crash,
            related={"the model is wrapped here": wrapper.site},
            group=wrapper.site,
            repair=wrap(state.site.at(subject), "{it}.module", changes_keys=True) if mendable else None,
            severity="error" if crash else "warning",
        )


def _adds_prefix(module: Module) -> bool:
    return module.type in PLAIN_WRAPPERS
