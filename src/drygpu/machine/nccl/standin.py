"""The object that torch registers as a group's NCCL backend. It answers questions, and carries no data."""

from __future__ import annotations

import functools
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, ProcessGroupGloo

from drygpu.machine import compat, unsupported
from drygpu.settings import LOOPBACK

TIMEOUT = timedelta(minutes=10)
_CALLS = "allgather allreduce allreduce_coalesced alltoall alltoall_base barrier broadcast gather recv reduce"
_CALLS += " reduce_scatter scatter send _allgather_base _reduce_scatter_base all_gather_single reduce_scatter_single"
_CALLS += " all_to_all_single gather_single gather_into_tensor all_gather_single_coalesced allgather_coalesced"
_CALLS += " reduce_scatter_single_coalesced recv_anysource allreduce_sparse"

# torch needs a C++ backend. Where Python cannot derive from its base class, an idle gloo group of one rank serves.
_DERIVABLE = compat.can_derive_backend()
_Base: Any = Backend if _DERIVABLE else ProcessGroupGloo
_BaseOptions: Any = Backend.Options if _DERIVABLE else object

_unclaimed: list[ProcessGroupNCCL] = []
_claimed: weakref.WeakKeyDictionary[Any, list[ProcessGroupNCCL]] = weakref.WeakKeyDictionary()

_UNSET = -(1 << 31)  # NCCL_CONFIG_UNDEF_INT


class NCCLConfig:
    """Tuning for NCCL, which changes no result."""

    blocking = cga_cluster_size = collnet_enable = cta_policy = max_ctas = max_p2p_peers = min_ctas = _UNSET
    nvls_ctas = split_share = traffic_class = _UNSET
    comm_name = net_name = None


class ProcessGroupNCCL(_Base):
    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)
    NCCLConfig = NCCLConfig
    supports_coalescing = supports_splitting = supports_shrinking = True
    supports_time_estimate = False
    group: Any = None  # the `group.Group` that does the work
    options: Any = None

    class Options(_BaseOptions):
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            if _DERIVABLE:
                super().__init__("nccl")
            self.is_high_priority_stream = is_high_priority_stream
            self.config = NCCLConfig()
            self.global_ranks_in_group: list[int] = []
            self.group_name = ""
            self.split_from: Any = None
            self.split_color = -2  # as torch's: not a split
            self._timeout = TIMEOUT

        def __deepcopy__(self, memo: object) -> Any:
            twin = type(self)()
            twin.__dict__.update(self.__dict__)
            return twin

    def __init__(self, store: Any, rank: int, size: int, options: Any = None) -> None:
        from drygpu.machine.nccl import variables

        variables.check()
        if _DERIVABLE:
            super().__init__(rank, size)
        else:
            settings = ProcessGroupGloo._Options()
            settings._devices, settings._threads = [_device()], 1
            super().__init__(dist.HashStore(), 0, 1, settings)
        self._rank, self._size = rank, size
        self.options = options if isinstance(options, self.Options) else self.Options()
        self.process_group: Any = lambda: None  # a weak reference, once torch has made the group
        _unclaimed.append(self)

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return "nccl"

    _get_backend_name = getBackendName = name

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self.options._timeout = timeout

    set_timeout = _set_default_timeout

    def _is_initialized(self) -> bool:
        return True

    @property
    def bound_device_id(self) -> torch.device | None:
        return getattr(self.process_group(), "bound_device_id", None)

    @staticmethod
    def get_runtime_nccl_version() -> tuple[int, ...]:
        return torch.cuda.nccl.version()

    get_build_nccl_version = get_runtime_nccl_version

    def get_error(self) -> Any:
        """There is never an error to report, because a failed call ends the process."""
        return compat.no_backend_error()

    def comm_split_count(self) -> int:
        return self.group.splits

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def _get_sequence_number_for_group(self) -> int:
        return self.group.collectives

    def _set_enable_nan_check(self, enabled: bool) -> None:
        self.group.checks_for_nan = enabled

    def shrink(self, excluded: list[int], flags: int = 0, options: Any = None) -> ProcessGroupNCCL:
        from drygpu.machine.nccl import creation

        return creation.shrink(self, excluded, flags, options)

    def _ignore(self, *_: object) -> None:
        """Communicators are made by `group.Group`, and the arbiter finds hangs without a timeout."""

    perform_nocolor_split = eager_connect_single_device = _set_sequence_number_for_group = _ignore
    _add_ephemeral_timeout = _group_start = _group_end = register_mem_pool = deregister_mem_pool = _ignore

    def _forward(self, call: str, *arguments: Any, **named: Any) -> Any:
        if (process_group := self.process_group()) is None:
            unsupported.refuse(
                "a ProcessGroupNCCL made by hand", "Make the group with init_process_group or new_group."
            )
        return getattr(process_group, call)(*arguments, **named)


for _call in _CALLS.split():
    setattr(ProcessGroupNCCL, _call, functools.partialmethod(ProcessGroupNCCL._forward, _call))


def claim(process_group: Any, group: Any) -> None:
    """Tie the newest stand-ins to their group. C++ holds only their C++ part, so this keeps the rest alive."""
    _claimed[process_group] = list(_unclaimed)
    while _unclaimed:
        backend = _unclaimed.pop()
        backend.process_group, backend.group = weakref.ref(process_group), group


@functools.cache
def _device() -> Any:
    return ProcessGroupGloo.create_device(hostname=LOOPBACK)
