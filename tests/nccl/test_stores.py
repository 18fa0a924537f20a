"""Waits for the keys of a store: a hang is proved only if no process can set the key."""

import textwrap

import pytest

KIND = "store-key-never-set"
DEFAULT = 'store = dist.PrefixStore("mine", dist.distributed_c10d._get_default_store())\n'
OWN = """\
ports = [None]
if rank == 0:
    store = dist.TCPStore("127.0.0.1", 0, USERS, True, wait_for_workers=False)
    ports = [store.port]
dist.broadcast_object_list(ports)
if rank != 0:
    store = dist.TCPStore("127.0.0.1", ports[0], USERS)
"""
SKIPPED = """
    for epoch in range(2):
        if rank == 0:
            if epoch == 0:  # cause
                store.set(f"best/{epoch}", "1")
        else:
            store.wait([f"best/{epoch}"])
        dist.barrier()
"""
MISSPELT = """
    if rank == 0:
        store.set("ready", "1")
    else:
        store.get("Ready")  # cause
"""
LATE = {
    "a rank that is busy": """
        if rank == 0:
            time.sleep(1.5)
            store.set("key", "1")
    """,
    "another thread": """
        import threading
        if rank == 0:
            threading.Timer(1.5, store.set, ("key", "1")).start()
    """,
    "a rank's child": """
        if rank == 0 and not os.fork():
            time.sleep(1.5)
            dist.TCPStore("127.0.0.1", ports[0]).set("key", "1")
            os._exit(0)
    """,
}


@pytest.mark.parametrize(
    ("store", "source", "key"),
    [(OWN.replace("USERS", "world"), SKIPPED, "'best/1'"), (DEFAULT, MISSPELT, "'Ready'")],
    ids=["skipped", "misspelt"],
)
def test_a_key_that_no_rank_can_set_is_a_hang(expect, store, source, key):
    (finding,) = expect("hung", KIND, store + textwrap.dedent(source)).findings
    assert finding.severity == "error"
    assert key in finding.message


@pytest.mark.parametrize("setter", LATE)
def test_a_key_that_comes_late_is_no_hang(expect, setter):
    waiting = 'if rank == 1:\n    assert store.get("key") == b"1"\ndist.barrier()\n'
    expect("passed", None, OWN.replace("USERS", "world") + textwrap.dedent(LATE[setter]) + waiting)


def test_a_wait_with_a_short_timeout_raises_torchs_error(expect):
    expect("passed", None, OWN.replace("USERS", "world") + textwrap.dedent("""
        import datetime, traceback
        if rank == 1:
            try:
                store.wait(["never"], datetime.timedelta(seconds=1.5))
            except dist.DistStoreError as error:
                assert len(traceback.extract_tb(error.__traceback__)) == 1 or sys.version_info < (3, 11)
            else:
                sys.exit("the wait returned")
        dist.barrier()
    """))  # fmt: skip


def test_a_deadlock_that_keeps_a_rank_from_setting_the_key_comes_first(expect):
    expect("hung", "send-recv-deadlock", DEFAULT + textwrap.dedent("""
        if rank == 2:
            store.get("done")
        else:
            dist.recv(torch.ones(1, device=device), 1 - rank)  # cause
            torch.cuda.synchronize()
            store.set("done", "1")
    """), ranks=3)  # fmt: skip
