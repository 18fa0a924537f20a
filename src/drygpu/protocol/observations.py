"""What the observers in a process see. The diagnosis decides what it means.

Those with a `key` go to the arbiter, which keeps each rank's latest for a key so that the ranks can be compared.
The others are records.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Literal, NamedTuple

from drygpu.protocol.events import Failed
from drygpu.protocol.layers import LayerPath
from drygpu.protocol.site import CallStack, Site
from drygpu.protocol.snapshot import Switch

Texts = Mapping[str, str]  # the user's files, by name

# ---- Modules and optimizers


class WrappedState(NamedTuple):
    """A state dict was taken through a wrapper, so its keys have the wrapper's prefix."""

    site: Site
    first_key: str | None
    wrapper: str


class LenientLoad(NamedTuple):
    """`load_state_dict(strict=False)` met keys that are missing and keys that are unexpected."""

    site: Site | None
    module: str
    missing: list[str]
    unexpected: list[str]
    sources: Texts


class ParameterLost(NamedTuple):
    """An attribute holds a moved copy of a parameter."""

    site: Site
    module: str
    attribute: str


class StaleOptimizer(NamedTuple):
    """An optimizer steps parameters that the model has dropped. Without `replaced`, it has dropped them all."""

    built: Site | None
    module: str
    replaced: Site | None = None
    attribute: str = ""


class WrapperWrite(NamedTuple):
    """An attribute of the model was set on its DataParallel or DDP wrapper."""

    site: Site | None
    wrapper: str
    module: str
    attribute: str
    sources: Texts


# ---- DataParallel


class ReplicaListing(NamedTuple):
    """A replica was asked for its parameters."""

    site: Site | None
    sources: Texts


class ReplicaWrite(NamedTuple):
    site: Site
    module: str
    attribute: str
    is_state: bool  # a buffer or a parameter
    running: list[str]  # the user's functions on the stack
    sources: Texts


class SequenceSplit(NamedTuple):
    """An RNN got a piece of each sequence, and not some of the sequences."""

    site: Site | None
    shape: tuple[int, ...]


# ---- Process groups and their GPUs


class GpuChoice(NamedTuple):
    """The GPU on which a rank made a call, and the rank's device settings at that moment."""

    gpu: int
    current: int
    visible: int  # how many GPUs it sees
    init: Site | None  # of init_process_group
    local_rank: str | None
    earlier: tuple[int, ...] = ()  # the GPUs that it has used in this group


class NcclRefusal(NamedTuple):
    rule: str
    call: str
    message: str
    dtype: str = ""
    device: str = ""
    origin: Site | None = None
    is_view: bool = False  # then `origin` made the tensor's memory, and not its shape
    reduction: str = ""
    choice: GpuChoice | None = None
    bound: int | None = None  # the GPU that `device_id=` named
    twins: tuple[int, ...] = ()  # the ranks that share a GPU
    bystander: bool = False  # this rank is not one of them


class Joined(NamedTuple):
    gpus: int  # on each node
    files: list[str]  # the user's that are imported

    @property
    def key(self) -> None:
        return None


class Switched(NamedTuple):
    """The user's lines that set something for the whole process, the latest last."""

    key: Switch
    lines: tuple[Site, ...]


class Handling(NamedTuple):
    """The latest error that the rank was handling when it called another rank."""

    error: Failed
    traceback: str

    @property
    def key(self) -> None:
        return None


class NewGroup(NamedTuple):
    key: int  # the counter that names the group
    members: tuple[int, ...]
    site: CallStack
    splits: bool  # from the default group


class Communicator(NamedTuple):
    group: str
    choice: GpuChoice

    @property
    def key(self) -> Hashable:
        return self.group, self.choice.gpu


class OwnGpu(NamedTuple):
    """The rank communicates on this GPU."""

    key: int  # physical


class TouchedGpu(NamedTuple):
    """The first memory that the rank put on a GPU."""

    key: int  # physical
    site: CallStack
    how: Literal["allocation", "load", "object"]


# ---- Training on several ranks

Model = tuple[str, int]  # its group, and how many models that group had wrapped by then


class DdpBuilt(NamedTuple):
    site: Site | None
    parameters: list[str]  # those that it reduces, in order


# How ranks hold a parameter. "tensor parallel" is for one that a plan leaves out, "by hand" for one whose gradient the
# program itself sums, and "replicas" for the copies that FSDP and DTensor keep.
Spread = Literal["DDP", "replicas", "tensor parallel", "by hand", "shards"]


class Replica(NamedTuple):
    """Parameters of which these ranks hold copies, or shards."""

    key: Model
    members: tuple[int, ...]
    site: CallStack
    how: Spread = "DDP"


class Weights(NamedTuple):
    model: Model
    moment: Hashable  # the same on every rank
    checksums: Mapping[str, int | None]
    site: CallStack  # of the optimizer's step, before which they are taken
    gradients: Mapping[str, int | None]
    backward: CallStack  # of the latest backward pass
    forwards: int  # how many the model has made
    settings: str  # the optimizer's, as text
    optimizer: Site | None  # where it was built
    rates: tuple[float, ...]
    writers: Mapping[str, Site]  # what last wrote each weight
    gradient_writers: Mapping[str, Site]  # only of those that the program wrote after the backward pass

    @property
    def key(self) -> Hashable:
        return self.model, self.moment


class Suspect(NamedTuple):
    """Something that would make a model's replicas drift apart."""

    model: Model
    what: Literal["added", "unfrozen", "no_sync", "bypass", "idle"]
    parameter: str = ""
    origin: Site | None = None
    site: CallStack = CallStack()
    classes: tuple[str, ...] = ()  # of the model's modules

    @property
    def key(self) -> Hashable:
        return self.model, self.what


class Ungraded(NamedTuple):
    """The parameters that the latest backward pass left without a gradient, of a DDP model or an FSDP unit."""

    key: Hashable
    wrapper: Literal["DDP", "FSDP"]
    parameters: Mapping[str, LayerPath]  # for each, the way to the largest part around it that got no gradient


class UnitRan(NamedTuple):
    """The forward pass of an FSDP unit began. Ranks must run their units in one order."""

    key: int  # a place in a ring, which holds the latest few
    number: int  # of all the passes that this rank has begun
    name: str
    position: int  # among the modules of the model; 0 for the model itself
    path: LayerPath


class Inputs(NamedTuple):
    """What a DDP model was given at one step."""

    key: Hashable
    members: tuple[int, ...]
    checksums: tuple[int | None, ...]
    site: CallStack
    loader: CallStack | None
    origin: Site | None


class Gradients(NamedTuple):
    """A rank's own gradients, before they were reduced."""

    key: Hashable
    members: tuple[int, ...]
    checksums: tuple[int | None, ...]
    site: CallStack
    loader: CallStack | None
    by_ddp: bool


class CutGradient(NamedTuple):
    """A tensor that needs a gradient went through a collective that has none, and the result reached a loss."""

    key: Hashable  # the same on every rank
    call: str
    members: tuple[int, ...]
    site: CallStack
    backward: CallStack
    keeps_own: bool  # the tensor still gets a gradient from this rank's loss
    loss: int | None  # its checksum


class PaddedSum(NamedTuple):
    """A call during or after a pass in which this rank's last sample is a repeat."""

    sampler: Site
    loop: CallStack
    samples: int
    dealt: int  # to all ranks together
    own: int  # to this rank
    call: str  # a collective, or "backward" if the pass trains
    site: CallStack
    counts: tuple[int, ...]  # which of `own` and one less are among the numbers that it sends

    @property
    def key(self) -> Hashable:
        return self.loop.lines, self.site.lines, self.counts


class FileWrite(NamedTuple):
    path: str
    collectives: tuple[tuple[tuple[int, ...], int], ...]  # how many the rank had made, by their groups' members
    site: CallStack

    @property
    def key(self) -> Hashable:
        return self.path, self.collectives


class SameOrder(NamedTuple):
    """A DistributedSampler dealt the order of its last pass again."""

    key: Site
    site: CallStack
    epoch: int


class LoaderReached(NamedTuple):
    """The most batches that the loop on this line has had."""

    key: Site
    batches: int


class FullLength(NamedTuple):
    """The batches that the loop on this line would have had without --batches."""

    key: Site
    batches: int
    groups: tuple[tuple[int, ...], ...]  # the members of each that had a collective after every batch


class LoaderEnded(NamedTuple):
    key: Site
    batches: int
