"""Compare drygpu with CUDA, and print every disagreement and each figure of docs/fidelity.md.

With no --on, all suites run on virtual GPUs. Where there is a real GPU, the probes and the cases then run on it too.
"""

from __future__ import annotations

import argparse
import collections
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from conformance.oracle import build
from conformance.suites import PARTS, SUITES, Part, expectations, module_of
from conformance.verdicts import CRASH, MISSING, UNKNOWN, Verdicts, outcome

_TRUTH = Path(__file__).with_name("truth")
_HUNG = 124
_GPU_SUITES = ("probes", "cases")


def record(part: Part, on: str, only: str) -> Verdicts:
    """The verdicts of one part, from a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "verdicts.json")
        command = [sys.executable, "-m", "conformance.record", part.suite, only, str(out)]
        path = os.pathsep.join(filter(None, [str(_TRUTH.parent.parent), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        if on == "drygpu":
            machine = ["--gpus", "2", "--gpu-model", part.model, "--memory", "16GiB"]
            command = [sys.executable, "-m", "drygpu", "run", *machine, "--", *command]
        elif on == "oracle":
            environment |= build.environment() | {"ORACLE_CAPABILITY": part.capability}
        while True:
            done = subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace"
            )
            if done.returncode != _HUNG or out.exists() or part.suite != "distributed":  # that one goes on after a hang
                break
        if not out.exists():
            sys.exit(f"{part.name} did not run to its end on {on}:\n{done.stderr[-3000:]}")
        return json.loads(out.read_text())


def ask_oracle(part: Part, only: str) -> Verdicts:
    return {name: got for name, got in record(part, "oracle", only).items() if got not in (UNKNOWN, CRASH)}


def update(part: Part) -> None:
    """Keep the outcomes that two runs on the oracle agree on. Calls named "group|variant" share a line."""
    first, second = (ask_oracle(part, "") for _ in range(2))
    groups: dict[str, Verdicts] = collections.defaultdict(dict)
    for name, verdict in first.items():
        if outcome(verdict) == outcome(second.get(name, MISSING)):
            group, _, variant = name.partition("|")
            groups[group][variant] = outcome(verdict)
    lines = (json.dumps({group: row}, separators=(",", ":"))[1:-1] for group, row in groups.items())
    (_TRUTH / f"{part.name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"{part.name}: kept {sum(map(len, groups.values())):,} of {len(first):,} verdicts")


def truth(part: Part) -> Verdicts:
    groups = json.loads((_TRUTH / f"{part.name}.json").read_text())
    return {f"{group}|{name}".rstrip("|"): verdict for group, row in groups.items() for name, verdict in row.items()}


def compare(part: Part, on: str, only: str, *, live: bool) -> bool:
    """Print the disagreements and the figures. True if known.toml has a reason for each disagreement."""
    got = record(part, on, only)
    wanted = dict.fromkeys(got, "ok") if not part.has_truth else ask_oracle(part, only) if live else truth(part)
    known, unexplained = expectations.read("known.toml").get(part.suite, {}), 0
    figures: dict[str, list[bool]] = collections.defaultdict(list)
    for name in (name for name in wanted if re.search(only, name)):
        if (verdict := got.get(name, MISSING)) == UNKNOWN:
            continue
        scores = list(module_of(part.suite).scores(name, wanted[name], verdict))
        for figure, agrees in scores:
            figures[figure].append(agrees)
        if not all(agrees for _, agrees in scores):
            print(f"  {name}\n      expected {wanted[name]}\n      got      {verdict}")
            reason = next((reason for pattern, reason in known.items() if re.fullmatch(pattern, name)), None)
            unexplained += reason is None
            if reason:
                print(f"      known    {reason}")
    for figure, marks in sorted(figures.items()):
        print(f"{part.name} on {on}, {figure}: {sum(marks):,} of {len(marks):,}", flush=True)
    if not figures:
        print(f"{part.name} on {on}: no call was compared")
    return bool(figures) and not unexplained


def has_real_gpu() -> bool:
    check = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", check], capture_output=True).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}, or a part such as attention-T4"
    )
    parser.add_argument("--on", choices=("drygpu", "gpu", "oracle"), help="what runs the calls")
    parser.add_argument("--only", default="", metavar="REGEX", help="the calls whose names match")
    parser.add_argument("--live", action="store_true", help="ask this torch's oracle, in place of conformance/truth")
    parser.add_argument("--update", action="store_true", help="record conformance/truth anew, on the oracle")
    options = parser.parse_args()
    if unknown := set(options.suites) - {*SUITES, *(part.name for part in PARTS)}:
        parser.error(f"there is no suite named {', '.join(sorted(unknown))}")
    parts = [part for part in PARTS if not options.suites or {part.suite, part.name} & set(options.suites)]
    if options.update:
        for part in parts:
            if part.has_truth:
                update(part)
        return 0
    if options.on == "gpu" and not has_real_gpu():
        parser.error("PyTorch finds no GPU on this machine")
    for_gpu = [part for part in parts if part.suite in _GPU_SUITES]
    runs = [
        (part, options.on or "drygpu") for part in (for_gpu if options.on == "gpu" and not options.suites else parts)
    ]
    if not options.on and for_gpu and has_real_gpu():
        runs += [(part, "gpu") for part in for_gpu]
    disagreeing = [part for part, on in runs if not compare(part, on, options.only, live=options.live)]
    return 1 if disagreeing else 0


if __name__ == "__main__":
    sys.exit(main())
