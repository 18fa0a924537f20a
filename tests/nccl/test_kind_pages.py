"""The examples in the pages of the distributed kinds do what the pages say."""

import re

import pytest

from drygpu import findings

ENDS = {
    "hung": "collective-on-some-ranks uneven-steps collective-mismatch send-recv-deadlock missing-set-device "
    "error-in-waiting-rank store-key-never-set",
    "failed": "nccl-refusal duplicate-gpu global-rank-as-device unused-parameter",
    "passed": "collective-order load-without-map-location crowded-gpu forward-bypasses-ddp parameter-after-wrap "
    "collective-not-awaited replicas-diverge sampler-without-set-epoch identical-batches nccl-timeout "
    "gather-without-gradient clip-by-local-norm padded-samples-in-metric concurrent-file-write",
}
KINDS = {kind: end for end, kinds in ENDS.items() for kind in kinds.split()}


def example(kind, number):
    source = re.findall(r"```python\n(.*?)```", findings.explanation(kind), re.S)[number]
    return source.replace('("nccl")', '("nccl", os.environ["STORE"], rank=rank, world_size=world)')


@pytest.mark.parametrize("kind", KINDS)
def test_the_failing_example_gets_its_finding(cluster, kind):
    outcome = cluster(example(kind, 0))
    assert (outcome.state, [finding.kind for finding in outcome.findings]) == (KINDS[kind], [kind]), outcome
    assert outcome.findings[0].cause


@pytest.mark.parametrize("kind", KINDS)
def test_the_fix_runs_clean(expect, kind):
    expect("passed", None, example(kind, 1))
