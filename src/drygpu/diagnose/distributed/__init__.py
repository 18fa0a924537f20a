"""Causes in programs of several ranks: of their errors (`CAUSES`), their hangs (`hangs`) and silent bugs (`silent`)."""

from drygpu.diagnose.distributed.devices import global_rank_as_device
from drygpu.diagnose.distributed.refusals import gloo_only, refusal
from drygpu.diagnose.distributed.unused import unused_parameter

CAUSES = (refusal, gloo_only, global_rank_as_device, unused_parameter)
