"""Three functions that prevent placement bugs. They are plain PyTorch, and safe to use on real GPUs."""

from drygpu.placement.checkpoints import CheckpointMismatch, load_state
from drygpu.placement.moving import NotMovedWarning, place
from drygpu.placement.wrappers import unwrap

__all__ = ["CheckpointMismatch", "NotMovedWarning", "load_state", "place", "unwrap"]
