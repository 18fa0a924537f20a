"""One account of why a tensor is where it is."""

from __future__ import annotations

from dataclasses import dataclass

from drygpu.findings import Location

# How strongly an account suggests that its tensor is the one out of place. The operand with the most is blamed.
DEFECT = 9.0  # wrong wherever the other operand is: a discarded move, a module in a plain list
UNMOVABLE = 7.5  # a fixed GPU inside a model is worse than a factory that names none: it cannot follow the model
SUSPECT = 7.0  # the usual ways to be left behind: a factory without a device, a fixed GPU in a replica
LIKELY = 6.0  # the program moves similar things and not this: the rest of the batch, or other models
OMISSION = 5.0  # never moved, which may be on purpose
DOUBTFUL = 4.0  # nothing is known but where it was made, or that a line names a fixed GPU outside the model
CHOICE = 3.0  # put there by a line that names the device
NEUTRAL = 1.0  # computed there, as its inputs were
SETTLED = 0.5  # a model is where its move put it, so even a computed input is blamed first


@dataclass(frozen=True)
class Verdict:
    kind: str
    cause: Location | None
    why: str  # a sentence
    fix: str
    weight: float
    subject: str | None = None  # the name that the user knows the tensor or its module by
    related: tuple[Location | None, ...] = ()
    detail: str | None = None
    fixed_gpu: bool = False  # on a GPU that was not chosen for this rank, replica or model
    deliberate: bool = False  # kept on the CPU by design, so the fault is where it meets a GPU tensor
