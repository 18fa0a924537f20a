"""The virtual machine's shape, carried to every process below the launcher in one environment variable."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass

from drygpu.gpu_models import GPU_MODELS, GpuModel

VARIABLE = "DRYGPU_SETTINGS"
KEEP_IN, KEEP_NONE_IN = "DRYGPU_KEEP_IN", "DRYGPU_KEEP_NONE_IN"  # for csrc/keeper.cpp
LONE_RANK = "DRYGPU_LONE_RANK"  # holds WORLD_SIZE where `--nodes`, and no launcher, has set that and LOCAL_RANK
LOOPBACK = "127.0.0.1"  # every rank and server of a run is on this address
MAX_GPUS = 64  # on one node
STAND_INS = ("apex", "flash_attn")  # the packages that drygpu can supply where they are not installed


class SetupError(RuntimeError):
    """drygpu itself cannot work here. The message says what to do."""


@dataclass(frozen=True)
class Settings:
    gpus: int = 2  # on each node, before CUDA_VISIBLE_DEVICES narrows them
    gpu_model: str = "A100"
    memory: int | None = None  # bytes on each GPU; None for the model's own
    folder: str | None = None  # private to this run: the records and the arbiter's socket
    node: int = 0
    nodes: int = 1
    stand_ins: str = ""  # the names given to --with, separated by spaces
    is_slurm_job: bool = False  # the command is sbatch or srun, which starts the processes of all nodes
    batches: int | None = None  # the most in one pass over a DataLoader
    steps: int | None = None  # of an optimizer, after which the run ends
    keep_going: bool = False
    shapes_only: bool = False
    hollow_above: int = 256 << 10  # with `shapes_only`, a floating tensor of more bytes has no values
    live_ranks: tuple[int, ...] = ()  # with `shapes_only`, those that run; drygpu chooses if there are none
    live_nodes: tuple[int, ...] = ()  # those on which the command is started, if not all
    may_restart: bool = False  # the launcher starts the job again if it needs other live ranks
    trace: str | None = None  # under `drygpu compare`, the folder in which this run's training is written down

    @property
    def model(self) -> GpuModel:
        return GPU_MODELS[self.gpu_model]

    @property
    def capacity(self) -> int:
        return self.memory or self.model.memory

    def to_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> Settings | None:
        """The settings of the run that this process belongs to, if any."""
        text = os.environ.get(VARIABLE)
        return cls.from_text(text) if text else None

    @classmethod
    def from_text(cls, text: str) -> Settings:
        fields = json.loads(text)
        return cls(**fields | {name: tuple(value) for name, value in fields.items() if isinstance(value, list)})
