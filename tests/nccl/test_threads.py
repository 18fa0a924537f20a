"""Which threads stop the proof of a hang: all that could still communicate, and no idle one."""

import functools
import logging
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from drygpu.machine.nccl import threads

log = logging.getLogger(__name__)


def publish():
    dist.barrier()


def by_name(operation="barrier"):
    getattr(dist, operation)()


def imported_late():
    from torch.distributed import barrier as meet

    meet()


class Reporter:
    def __init__(self, sink):
        self.sink = sink

    def flush(self):
        self.sink()


class Synced(torch.nn.Module):
    def forward(self):
        publish()


def heartbeat():
    log.info("rank %s lives at %s", dist.get_rank(), time.time())


def send_mail():
    """Its name sounds like a collective."""
    return sum(range(3))


def prefetch(loader=DataLoader(list(range(10_000)), batch_size=2)):  # noqa: B008
    return [batch.pin_memory() for batch in loader]


REPORTER, NESTED, JOBS = Reporter(publish), torch.nn.Sequential(Synced()), queue.Queue()
JOBS.put(publish)
COMMUNICATE = {
    "through a helper": lambda: publish(),
    "through getattr": by_name,
    "through a late import": imported_late,
    "through an object's callback": lambda: REPORTER.flush(),
    "through a partial": functools.partial(Reporter.flush, REPORTER),
    "through a child module": lambda: NESTED(),
    "through a queue": lambda: JOBS.get()(),
    "through the hooks of a backward pass": lambda: torch.ones(1).backward(),
}
IDLE = {"a heartbeat": heartbeat, "a misleading name": lambda: send_mail(), "a prefetcher": prefetch}


def could_post(thread):
    others = set(sys._current_frames()) - {thread.ident}
    return threads.others_could_post(others, set(), for_backward=False)


def could_post_from_a_timer(work):
    timer = threading.Timer(600, work)
    timer.start()
    try:
        return could_post(timer)
    finally:
        timer.cancel()


@pytest.mark.parametrize("name", [*COMMUNICATE, *IDLE])
@pytest.mark.parametrize("daemon", [True, False])
def test_a_thread_that_is_yet_to_do_its_work(name, daemon):
    work, over = {**COMMUNICATE, **IDLE}[name], threading.Event()
    thread = threading.Thread(target=lambda: over.wait() or work(), daemon=daemon)
    thread.start()
    try:
        assert could_post(thread) == (name in COMMUNICATE)
    finally:
        over.set()


@pytest.mark.parametrize(("work", "expected"), [(publish, True), (heartbeat, False)])
def test_a_timer(work, expected):
    assert could_post_from_a_timer(work) == expected


@pytest.mark.parametrize(("name", "expected"), [("job", True), ("job.heartbeat", True), ("another", False)])
def test_a_thread_that_logs_runs_only_the_handlers_on_its_messages_way(name, expected, monkeypatch):
    handler, own = logging.Handler(), logging.getLogger("job.heartbeat")
    handler.emit = lambda record: publish()
    monkeypatch.setattr(logging.getLogger(name), "handlers", [handler])
    assert could_post_from_a_timer(lambda: own.warning("alive")) == expected


class Publishes(logging.Handler):
    def emit(self, record):
        publish()


class Mails(logging.Handler):
    def emit(self, record):
        send_mail()


LOOK_UP_A_LOGGER = {
    "by name": ("metrics", lambda: logging.getLogger("metrics").warning("alive")),
    "by a computed name": ("metrics", lambda name="metrics.rank", get=logging.getLogger: get(name).warning("alive")),
    "named like a standard module": ("profile", lambda: logging.getLogger("profile").warning("alive")),
    "the root": (None, lambda: logging.warning("alive")),
}


@pytest.mark.parametrize("way", LOOK_UP_A_LOGGER)
@pytest.mark.parametrize("communicates", [True, False])
def test_a_thread_that_looks_up_its_logger(way, communicates, monkeypatch):
    (name, work), handler = LOOK_UP_A_LOGGER[way], Publishes() if communicates else Mails()
    monkeypatch.setattr(logging.getLogger(name), "handlers", [handler])
    monkeypatch.setattr(logging.getLogger("torch.part"), "filters", [lambda record: publish()])
    assert could_post_from_a_timer(work) == communicates


def test_a_pool_counts_only_while_it_has_such_work():
    over = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(threading.current_thread).result()
        assert not could_post(worker)
        pool.submit(over.wait)
        waiting = pool.submit(publish)
        assert could_post(worker)
        waiting.cancel()
        over.set()


def test_the_monitor_of_a_progress_bar_is_idle():
    tqdm = pytest.importorskip("tqdm").tqdm
    with tqdm(DataLoader(list(range(100)))) as bar:
        assert not could_post(bar.monitor)
