"""Each way to hang, and the line that is blamed for it."""

import pytest

SOME, UNEVEN, MISMATCH = "collective-on-some-ranks", "uneven-steps", "collective-mismatch"
ORDER, DEADLOCK = "collective-order", "send-recv-deadlock"

HANGS = {
    "logging helper returns early": (SOME, 3, """
        HELPERS
        def is_main():
            return dist.get_rank() == 0
        def mean(value):
            dist.all_reduce(value)
            return value.sum().item()
        def log(value):
            if not is_main():  # cause
                return
            print(mean(value))
        for step in range(3):
            if step % 2 == 0:
                log(ones())
        dist.destroy_process_group()
    """),
    "a reduction on rank 0 takes the others' barrier": (SOME, 2, """
        loss = torch.rand((), device=device)
        dist.barrier()
        if rank == 0:  # cause
            dist.all_reduce(loss)
            print(loss.item())
        dist.barrier()
    """),
    "a barrier inside the saving branch": (SOME, 4, """
        HELPERS
        model, optimizer = trainer()
        for epoch in range(2):
            update(model(batch()).sum(), optimizer)
            if rank == 0:  # cause
                dist.barrier()
    """),
    "a flag on an object": (SOME, 2, """
        HELPERS
        class Loop:
            def __init__(self):
                self.leader = dist.get_rank() == 0
            def finish(self):
                if self.leader:  # cause
                    dist.all_gather_object([None] * world, {"done": True})
        dist.all_reduce(ones())
        Loop().finish()
    """),
    "the inner branch of two": (SOME, 4, """
        HELPERS
        WORKERS = [1, 2, 3]
        group = dist.new_group(WORKERS)
        if rank in WORKERS:
            dist.all_reduce(ones(), group=group)
            if rank != 3:  # cause
                dist.all_reduce(ones(), group=group)
        dist.barrier()
    """),
    "a new best score on one rank": (SOME, 2, """
        HELPERS
        best = 1.0
        for epoch in range(3):
            dist.all_reduce(ones())
            score = torch.tensor([0.9, 0.8 + rank, 0.7 + rank])[epoch].item()
            if score < best:  # cause
                best = score
                dist.barrier()
    """),
    "a file that one rank finds": (SOME, 2, """
        HELPERS
        open("cache0", "w").close()
        def load(path):
            if os.path.exists(path):  # cause
                return
            dist.broadcast(ones(), src=0)
        load(f"cache{rank}")
        dist.all_reduce(ones(5))
    """),
    "an error swallowed on one rank": (SOME, 2, """
        HELPERS
        model, optimizer = trainer()
        def fetch(step):
            if (step, rank) == (2, 1):
                raise ValueError("corrupt sample")
            return batch()
        for step in range(4):
            try:
                update(model(fetch(step)).sum(), optimizer)
            except ValueError:  # cause
                continue
        dist.barrier()
    """),
    "one rank exits": (SOME, 3, """
        HELPERS
        dist.barrier()
        if rank == 2:  # cause
            sys.exit(0)
        dist.all_reduce(total := ones())
        print(total)
    """),
    "continue on a bad loss": (UNEVEN, 2, """
        HELPERS
        model, optimizer = trainer()
        data = torch.randn(16, 3)
        data[5] = float("nan")
        loader = DataLoader(TensorDataset(data), 2, sampler=DistributedSampler(data, shuffle=False))
        for (x,) in loader:
            loss = model(x.to(device)).sum()
            if not torch.isfinite(loss):  # cause
                continue
            update(loss, optimizer)
        dist.barrier()
    """),
    "break on a local loss, beside one on the step": (UNEVEN, 3, """
        HELPERS
        model, optimizer = trainer()
        LIMIT = 100
        for step in range(8):
            if step > LIMIT:
                break
            loss = model(batch()).sum() * 0 + (rank + 1) / (step + 1)
            update(loss, optimizer)
            if loss.item() < 0.3:  # cause
                break
        dist.destroy_process_group()
    """),
    "a stream that is handed the rank": (UNEVEN, 2, """
        HELPERS
        model, optimizer = trainer()
        class Stream(torch.utils.data.IterableDataset):
            def __init__(self, rank, world):
                self.files = range(5)[rank::world]  # cause
            def __iter__(self):
                for _ in self.files:
                    yield torch.randn(3)
        for x in DataLoader(Stream(dist.get_rank(), world)):
            update(model(x.to(device)).sum(), optimizer)
        dist.barrier()
    """),
    "a strided shard, beside an agreed early stop": (UNEVEN, 3, """
        HELPERS
        model, optimizer = trainer()
        def shard(items):
            return items[rank::world]  # cause
        def epoch(batches):
            for x in batches:
                update(loss := model(x.to(device)).sum(), optimizer)
            return loss.detach()
        mine = shard([torch.randn(4, 3) for _ in range(7)])
        for _ in range(2):
            loss = epoch(mine)
            dist.all_reduce(loss)
            if loss.item() > 1e9:
                break
    """),
    "a subset for each rank": (UNEVEN, 2, """
        HELPERS
        model, optimizer = trainer()
        data = TensorDataset(torch.randn(9, 3))
        mine = torch.utils.data.Subset(data, range(rank, len(data), world))  # cause
        loader = DataLoader(mine, batch_size=2)
        for epoch in range(2):
            for step, (x,) in enumerate(loader):
                update(model(x.to(device)).sum(), optimizer)
        dist.destroy_process_group()
    """),
    "a count from the rank": (UNEVEN, 2, """
        HELPERS
        steps = 3 + rank  # cause
        for _ in range(steps):
            dist.all_reduce(ones())
    """),
    "generation ends at different lengths": (UNEVEN, 2, """
        HELPERS
        left = torch.tensor(2 + rank, device=device)
        while left.item() > 0:  # cause
            dist.all_reduce(ones())
            left -= 1
        dist.barrier()
    """),
    "predictions of different lengths": (MISMATCH, 3, """
        def gather(tensor):
            pieces = [torch.empty_like(tensor) for _ in range(world)]
            dist.all_gather(pieces, tensor)
            return torch.cat(pieces)
        predictions = torch.randn(10).tensor_split(world)[rank].to(device)  # cause
        print(gather(predictions))
    """),
    "a receiver's buffer of another dtype": (MISMATCH, 2, """
        if rank == 0:
            dist.broadcast(torch.arange(4, device=device), src=0)
        else:
            buffer = torch.empty(4, device=device)  # cause
            dist.broadcast(buffer, src=0)
    """),
    "a receive of the wrong size": (MISMATCH, 2, """
        if rank == 0:
            dist.send(torch.ones(8, device=device), 1)
        else:
            buffer = torch.empty(4, device=device)  # cause
            dist.recv(buffer, 0)
    """),
    "every rank its own root": (MISMATCH, 2, """
        dist.broadcast(torch.ones(2, device=device), src=rank)  # cause
    """),
    "splits that do not agree": (MISMATCH, 2, """
        sent = torch.ones(4, device=device)  # cause
        sizes = [[1, 3], [2, 2]][rank]
        dist.all_to_all_single(torch.empty(4, device=device), sent, sizes, sizes)
    """),
    "another operation in each arm": (SOME, 2, """
        HELPERS
        if rank == 0:  # cause
            dist.reduce(ones(), dst=0)
        else:
            dist.all_reduce(ones())
    """),
    "two groups in opposite orders": (ORDER, 2, """
        HELPERS
        first, second = dist.new_group(), dist.new_group()
        for group in (first, second):
            dist.barrier(group)
        if rank == 0:  # cause
            dist.all_reduce(ones(), group=first)
            dist.all_reduce(ones(), group=second)
        else:
            dist.all_reduce(ones(), group=second)
            dist.all_reduce(ones(), group=first)
    """),
    "a dict in another order": (ORDER, 2, """
        metrics = {"loss": torch.ones(1, device=device), "counts": torch.ones(5, device=device)}
        names = list(metrics)[:: 1 - 2 * rank]
        for name in names:  # cause
            dist.all_reduce(metrics[name])
    """),
    "a ring that receives first": (DEADLOCK, 4, """
        HELPERS
        def shift(tensor):
            received = torch.empty_like(tensor)
            dist.recv(received, (rank - 1) % world)  # cause
            dist.send(tensor, (rank + 1) % world)
            return received
        print(shift(ones()))
    """),
    "irecv before isend, unbatched": (DEADLOCK, 2, """
        HELPERS
        works = [dist.irecv(got := ones(), 1 - rank)]  # cause
        works.append(dist.isend(ones(), 1 - rank))
        for work in works:
            work.wait()
        print(got)
    """),
    "large sends before the receives": (DEADLOCK, 2, """
        HELPERS
        dist.send(ones(2 << 20), 1 - rank)  # cause
        dist.recv(ones(2 << 20), 1 - rank)
    """),
    "new_group on its members only": (SOME, 4, """
        HELPERS
        def make(members):
            if rank not in members:  # cause
                return None
            return dist.new_group(members)
        trio, pair = make([0, 1, 2]), make([2, 3])
        if pair:
            dist.all_reduce(ones(), group=pair)
        dist.barrier()
    """),
    "new_group on its members only, with device_id": (SOME, 3, """
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", os.environ["STORE"], rank=rank, world_size=world, device_id=device)
        if rank < 2:  # cause
            dist.new_group([0, 1])
        dist.barrier()
    """),
    "one rank in a gloo barrier": (SOME, 2, """
        control = dist.new_group(backend="gloo")
        dist.barrier()
        if rank == 1:  # cause
            dist.barrier(control)
        dist.barrier()
    """),
    "objects after a barrier, without set_device": ("missing-set-device", 2, """
        dist.init_process_group("nccl", os.environ["STORE"], rank=rank, world_size=world)  # cause
        dist.barrier()
        dist.broadcast_object_list([{"seed": 1}], src=0)
    """),
    "with a heartbeat thread": (SOME, 2, """
        import threading
        def beat():
            while True:
                time.sleep(0.1)
        threading.Thread(target=beat, daemon=True).start()
        group = dist.new_group()
        if rank == 0:  # cause
            dist.barrier(group)
        dist.barrier()
    """),
    "a step count from each rank's share": (UNEVEN, 2, """
        HELPERS
        def evaluate(items):
            per = (len(items) + world - 1) // world
            start = rank * per  # cause
            mine = items[start:start + per]  # cause
            out = []
            for i in range(0, len(mine), 2):
                dist.all_gather([ones() for _ in range(world)], ones())
            dist.barrier()
        evaluate(list(range(9)))
    """),
    "a loss that returns early on an empty batch": (SOME, 2, """
        HELPERS
        def criterion(boxes):
            if len(boxes) == 0:  # cause
                return torch.zeros((), device=device)
            n = torch.tensor([len(boxes)], device=device)
            dist.all_reduce(n)
            return boxes.sum() / n
        for count in [[2, 3], [2, 0]][rank]:
            criterion(torch.rand(count, device=device))
            dist.all_reduce(ones(7))
    """),
    "a decorator for the leader": (SOME, 2, """
        HELPERS
        def master_only(fn):
            def inner(*a):
                if dist.get_rank() == 0:
                    return fn(*a)
            return inner
        @master_only  # cause
        def save():
            dist.barrier()
        dist.all_reduce(ones())
        save()
        dist.all_reduce(ones())
    """),
    "an inferred dtype, moved later": (MISMATCH, 2, """
        HELPERS
        hits = 0
        for x in ([0.5] if rank == 0 else []):
            hits += x
        t = torch.tensor(hits)  # cause
        t = t.to(device)
        dist.all_reduce(t)
        print(t)
    """),
    "new_group with each rank's own list": (SOME, 3, """
        HELPERS
        left = dist.new_group(sorted([rank, (rank + 1) % world]))  # cause
        dist.all_reduce(ones(), group=left)
        dist.barrier()
    """),
    "a library's decorator for the leader": (SOME, 2, """
        library = {"dist": dist}
        exec("def rank_zero_only(call): return lambda: call() if dist.get_rank() == 0 else None", library)
        rank_zero_only = library["rank_zero_only"]
        @rank_zero_only  # cause
        def save():
            dist.all_gather_object([None] * world, "state")
        save()
        dist.barrier()
    """),
    "a batch skipped in a handler, in a shard of equal length": (UNEVEN, 2, """
        HELPERS
        model, optimizer = trainer()
        sizes = [3, 3, 3, 5, 3, 3]
        for size in sizes[rank::world]:
            try:
                loss = model(torch.randn(4, size, device=device)).sum()
            except RuntimeError as error:  # cause
                if "shapes" in str(error):
                    continue
                raise
            update(loss, optimizer)
        dist.barrier()
    """),
    "a layer dropped under the FSDP wrapper": (SOME, 2, """
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
        HELPERS
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList(FSDP(nn.Linear(3, 3).to(device)) for _ in range(3))
                self.head = nn.Linear(3, 1)
            def forward(self, x):
                for i, layer in enumerate(self.layers):
                    if torch.tensor(rank * i).item() != 1:  # cause
                        x = layer(x)
                return self.head(x)
        model = FSDP(Net().to(device))
        model(batch()).sum().backward()
        dist.barrier()
    """),
    "the last sharded layer dropped": (SOME, 2, """
        from torch.distributed.fsdp import fully_shard
        HELPERS
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))
            def forward(self, x):
                for i, layer in enumerate(self.layers):
                    if torch.tensor(rank * i).item() == 2:  # cause
                        continue
                    x = layer(x)
                return x
        model = Net().to(device)
        for layer in (*model.layers, model):
            fully_shard(layer)
        model(batch()).sum().backward()
        dist.barrier()
    """),
    "a sharded tower without its input": (SOME, 2, """
        from torch.distributed.fsdp import fully_shard
        HELPERS
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.vision = nn.Linear(3, 3)
                self.text = nn.Linear(3, 5)
            def forward(self, x, image=None):
                if image is not None:  # cause
                    x = x + self.vision(image)
                return self.text(x)
        model = Net().to(device)
        fully_shard(model.vision); fully_shard(model.text); fully_shard(model)
        for i in range(2):
            model(batch(), batch() if (i, rank) != (1, 1) else None).sum().backward()
        dist.barrier()
    """),
    "a sharded model evaluated on one rank": (SOME, 2, """
        from torch.distributed.fsdp import fully_shard
        HELPERS
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 5)).to(device)
        for layer in (*model, model):
            fully_shard(layer)
        for i in range(2):
            model(batch()).sum().backward()
            if rank == 0:  # cause
                with torch.no_grad():
                    model(batch())
        dist.barrier()
    """),
    "experts picked by index": (MISMATCH, 2, """
        from torch.distributed.fsdp import fully_shard
        HELPERS
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))
            def forward(self, x, choice):
                for index in choice.unique().tolist():
                    expert = self.experts[index]  # cause
                    x = expert(x)
                return x
        model = fully_shard(Net().to(device))
        loss = model(batch(), torch.tensor([0, 1, 2 - rank])).sum()
        loss.backward()
        dist.barrier()
    """),
    "a key that passes through helpers": ("store-key-never-set", 2, """
        class Mailbox:
            def __init__(self):
                self.store = dist.distributed_c10d._get_default_store()
            def post(self, key, value):
                self.store.set(key, value)
            def take(self, key):
                return self.store.get(key)
        box = Mailbox()
        for epoch in range(2):
            if rank == 0 and epoch % 2 == 0:  # cause
                box.post(f"best{epoch}", "1")
            if rank:
                box.take(f"best{epoch}")
        dist.barrier()
    """),
}  # fmt: skip

EXPERTS = """
        HELPERS
        class Other(nn.Module):
            def forward(self, x):
                return self.experts(x) if x.sum() > 0 else x
        class Mixture(nn.Module):
            def __init__(self):
                super().__init__()
                self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))
            def forward(self, x, choice):
                for number, expert in enumerate(self.experts):
                    if not (choice == number).any():  # cause
                        continue
                    x = expert(x)
                return x
        model = WRAP(Mixture().to(device))
        loss = model(batch(), torch.tensor([0, 1 - rank])).sum()
        loss.backward()
        dist.all_reduce(loss.detach())
        print(loss.item())
"""


@pytest.mark.parametrize(("wrapper", "kind"), [("DDP", "unused-parameter"), ("fully_shard", MISMATCH)])
def test_a_layer_that_one_rank_skips_is_named(expect, wrapper, kind):
    source = "\n        from torch.distributed.fsdp import fully_shard" * (wrapper != "DDP") + EXPERTS
    (finding,) = expect("hung", kind, source.replace("WRAP", wrapper)).findings
    assert "`experts.1` got no gradient on rank 1" in finding.message


def test_the_error_that_a_waiting_rank_handles_is_the_finding(expect):
    outcome = expect("hung", "factory-without-device", """
        HELPERS
        try:
            total = ones() + (torch.ones(2) if rank else 0)  # cause
            dist.all_reduce(total)
        finally:
            dist.barrier()
    """)  # fmt: skip
    assert outcome.findings[0].ranks == (1,)
    assert "Traceback" in outcome.findings[0].detail
    assert "RuntimeError: Expected all tensors" in outcome.findings[0].detail


def test_of_two_equal_guesses_neither_is_the_cause(cluster):
    outcome = cluster("""
        HELPERS
        def step(number):
            if os.path.exists(f"skip{number}"):  # cause
                return
            if torch.tensor(rank + number).item() > 1:  # cause
                return
            dist.all_reduce(ones())
        for number in range(2):
            step(number)
        dist.barrier()
    """)
    (finding,) = outcome.findings
    assert finding.cause is None
    assert set(outcome.marked) <= {place.line for place in finding.related}


def test_a_buffer_of_the_exchanged_size_is_not_blamed_for_what_the_sender_has(cluster):
    outcome = cluster("""
        count = torch.tensor(3 if rank == 0 else 0, device=device)
        dist.broadcast(count, src=0)
        if rank == 0:
            rows = torch.ones(3, 2, device=device)  # cause
        else:
            rows = torch.empty(count.item(), device=device)  # cause
        dist.broadcast(rows, src=0)
    """)
    (finding,) = outcome.findings
    assert (finding.kind, finding.cause) == (MISMATCH, None)
    assert set(outcome.marked) <= {place.line for place in finding.related}
    assert "Exchange" not in finding.fix


@pytest.mark.parametrize("name", HANGS)
def test_a_hang_is_proved_and_its_cause_named(expect, name):
    kind, ranks, source = HANGS[name]
    assert expect("hung", kind, source, ranks).findings[0].severity == "error"


def test_the_table_has_a_row_for_each_group_of_like_ranks(cluster):
    outcome = cluster(
        """
        dist.barrier()
        if rank == 0:
            dist.broadcast(torch.ones(3, device=device), src=0)
        dist.barrier()
        """,
        ranks=4,
    )
    _, *rows = outcome.findings[0].detail.splitlines()
    assert [" ".join(row.split()[:5]) for row in rows] == [
        "0 waits in broadcast float32[3]",
        f"1-3 waits in barrier {rows[1].split()[4]}",
    ]
    assert rows[1].endswith("train.py:12")


def test_a_cycle_that_only_eager_execution_makes_is_a_warning(cluster):
    outcome = cluster("""
        control = dist.new_group(backend="gloo")
        dist.barrier()
        total = torch.ones(2, device=device)
        if rank == 0:
            dist.all_reduce(total)
            total *= 2
        dist.barrier(control)
        if rank == 1:
            dist.all_reduce(total)
    """)
    assert outcome.state == "hung"
    assert [(finding.severity, "may hang" in finding.message) for finding in outcome.findings] == [("warning", True)]


def test_gloo_raises_where_nccl_would_hang_and_gets_the_same_cause(expect):
    expect("failed", UNEVEN, """
        dist.init_process_group("gloo", os.environ["STORE"], rank=rank, world_size=world)
        for _ in range(2 + rank):  # cause
            dist.all_reduce(torch.ones(2))
    """)  # fmt: skip
