"""What NCCL refuses and gloo would take, and the line that is blamed."""

import pytest

REFUSAL, DUPLICATE, UNSET = "nccl-refusal", "duplicate-gpu", "missing-set-device"
INIT = 'dist.init_process_group("nccl", os.environ["STORE"], rank=rank, world_size=world'

ERRORS = {
    "a counter on the CPU": (REFUSAL, "No backend type associated with device type cpu", """
        total = torch.zeros(2)  # cause
        total[0] += 1
        dist.all_reduce(total)
    """),
    "a transposed view": (REFUSAL, "ValueError: Tensors must be contiguous", """
        def share(tensor):
            dist.broadcast(tensor, src=0)
        weights = torch.randn(3, 4, device=device)
        flipped = weights.t()  # cause
        share(flipped)
    """),
    "a column": (REFUSAL, "ValueError: Tensors must be contiguous", """
        hidden = torch.randn(3, 4, device=device)
        first = hidden[:, 0]  # cause
        dist.all_gather([torch.empty_like(first) for _ in range(world)], first)
    """),
    "short integers": (REFUSAL, "TypeError: Input tensor data type is not supported for NCCL process group: Short", """
        codes = torch.arange(4).short()  # cause
        codes = codes.to(device)
        dist.broadcast(codes, src=0)
    """),
    "a bitwise reduction": (REFUSAL, "ValueError: Cannot use ReduceOp.BOR with NCCL", """
        def combine(tensor, op):
            dist.all_reduce(tensor, op=op)
        combine(torch.ones(1, dtype=torch.int32, device=device), dist.ReduceOp.BOR)  # cause
    """),
    "a buffer of another dtype": (REFUSAL, "TypeError: output tensor must have the same type", """
        everyone = torch.empty(2 * world, device=device)  # cause
        dist.all_gather_into_tensor(everyone, torch.arange(2, device=device))
    """),
    "a receive from anyone": (REFUSAL, "does not support recvAnysource", """
        dist.recv(torch.ones(1, device=device))  # cause
    """),
    "sparse gradients": (REFUSAL, "sparse tensors", """
        table = nn.Embedding(9, 2, sparse=True)  # cause
        model = DDP(table.to(device))
        model(torch.tensor([rank], device=device)).sum().backward()
    """),
    "a fixed GPU": (DUPLICATE, "Duplicate GPU detected", f"""
        {INIT})
        target = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")  # cause
        DDP(nn.Linear(2, 2).to(target))
    """),
    "set_device with a constant": (DUPLICATE, "ncclInvalidUsage", f"""
        def start(gpu=0):  # cause
            torch.cuda.set_device(gpu)
            {INIT})
        start()
        dist.all_reduce(torch.ones(1).cuda())
    """),
    "a bare cuda": (UNSET, "Duplicate GPU detected", f"""
        {INIT})
        target = torch.device("cuda")  # cause
        dist.all_reduce(torch.ones(1, device=target))
    """),
    "objects first": (UNSET, "Duplicate GPU detected", f"""
        {INIT})  # cause
        dist.all_gather_object([None] * world, rank)
    """),
    "moved before set_device": (UNSET, "Duplicate GPU detected", f"""
        net = nn.Linear(2, 2).cuda()  # cause
        torch.cuda.set_device(device)
        {INIT})
        DDP(net)
    """),
    "device_id does not set the device": (UNSET, "not on device passed to init_process_group", f"""
        {INIT}, device_id=device)  # cause
        dist.all_reduce(torch.ones(1).cuda())
    """),
    "a layer that one rank skips": ("unused-parameter", "Expected to have finished reduction", """
        HELPERS
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.extra = nn.Linear(3, 3), nn.Linear(3, 3)
            def forward(self, x, deep):
                x = self.body(x)
                if deep:  # cause
                    x = self.extra(x)
                return x
        model, optimizer = trainer(Net())
        for step in range(4):
            update(model(batch(), step < 2 or rank == 0).sum(), optimizer)
    """),
    "a head picked by its key": ("unused-parameter", "Expected to have finished reduction", """
        HELPERS
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.Linear(3, 3)
                self.heads = nn.ModuleDict({"a": nn.Linear(3, 1), "b": nn.Linear(3, 1)})
            def forward(self, x, task):
                return self.heads[task](self.body(x))  # cause
        model, optimizer = trainer(Net())
        for i in range(3):
            update(model(batch(), "ab"[rank]).sum(), optimizer)
    """),
    "layers that an option leaves unused": ("unused-parameter", "Expected to have finished reduction", """
        HELPERS
        class Mlp(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = nn.Linear(3, 3)
            def forward(self, x):
                return self.inner(x)
        class Net(nn.Module):
            def __init__(self, refine=False):
                super().__init__()
                self.body, self.refine = nn.Linear(3, 3), refine
                self.refiners = nn.ModuleList([Mlp(), Mlp()])  # cause
            def forward(self, x):
                for layer in self.refiners if self.refine else ():
                    x = layer(x)
                return self.body(x)
        model, optimizer = trainer(Net())
        for i in range(2):
            update(model(batch()).sum(), optimizer)
    """),
    "gathered objects on their senders' GPUs": ("input-not-moved", "same device", """
        HELPERS
        import pickle
        def collect(items):
            parts = [None] * world
            dist.all_gather_object(parts, pickle.dumps(items))
            return [item for part in parts for item in pickle.loads(part)]
        scores = collect([ones()])  # cause
        if rank == 0:
            torch.stack(scores)
    """),
    "a copy of a meter on the CPU": (REFUSAL, "No backend type", """
        class Meter:
            def __init__(self):
                self.total = torch.zeros(2)  # cause
            def sync(self):
                t = self.total.clone()
                dist.all_reduce(t)
        Meter().sync()
    """),
    "a buffer of short integers": (REFUSAL, "Short", """
        net = nn.Linear(2, 2)
        net.register_buffer("ids", torch.zeros(3, dtype=torch.int16))  # cause
        DDP(net.to(device))
    """),
    "strides that an operator keeps": (REFUSAL, "contiguous", """
        def embed(x):
            y = x.transpose(0, 1)  # cause
            return y * 2
        def gather(f):
            out = [torch.zeros_like(f) for _ in range(world)]
            dist.all_gather(out, f)
        gather(embed(torch.randn(3, 4, device=device)))
    """),
    "float8 before Hopper": (REFUSAL, "FP8 reduction support begins with sm90", """
        packed = torch.ones(8, device=device).to(torch.float8_e5m2)  # cause
        dist.reduce_scatter_tensor(packed[:4].clone(), packed)
    """),
    "rows that keep a dimension": (REFUSAL, "invalid tensor size at index 0 (expected (3), got (1, 3))", """
        rows = [torch.empty(1, 3, device=device) for _ in range(world)]  # cause
        dist.gather(torch.ones(3, device=device), rows if rank == 0 else None, dst=0)
    """),
    "pieces that keep a dimension": (REFUSAL, "invalid tensor size at index 0 (expected (3), got (1, 3))", """
        table = torch.ones(world, 3, device=device)
        rows = list(table.split(1))  # cause
        mine = torch.empty(1, 3, device=device).view(3)
        dist.scatter(mine, rows if rank == 0 else None, src=0)
    """),
    "buffers that require a gradient": (REFUSAL, "a leaf Variable that requires grad", """
        buffers = [torch.zeros(2, device=device, requires_grad=True) for _ in range(world)]  # cause
        dist.all_gather(buffers, torch.ones(2, device=device))
    """),
    "a switch that torch cannot read": (REFUSAL, "Invalid value for environment variable: NCCL_BLOCKING_WAIT", f"""
        os.environ["NCCL_BLOCKING_WAIT"] = "on"  # cause
        {INIT})
    """),
    "shapes that debug mode compares": ("collective-mismatch", "Detected mismatch between collectives", f"""
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        {INIT}, device_id=device)
        block = torch.ones((2, 3) if rank else (3, 2), device=device)  # cause
        dist.all_reduce(block)
    """),
}  # fmt: skip


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_is_raised_and_its_cause_named(expect, name):
    kind, text, source = ERRORS[name]
    assert text in expect("failed", kind, source).output


def test_a_refusal_that_the_program_survives_is_no_finding(expect):
    expect("passed", None, """
        try:
            dist.all_reduce(torch.ones(2, dtype=torch.int16, device=device))
        except TypeError:
            dist.all_reduce(torch.ones(2, dtype=torch.int32, device=device))
    """)  # fmt: skip


def test_a_later_error_in_the_same_words_is_not_taken_for_the_refusal(cluster):
    outcome = cluster("""
        try:
            dist.all_reduce(torch.ones(2, 3, device=device).t())
        except ValueError:
            pass
        raise ValueError("Tensors must be contiguous")
    """)
    assert outcome.state == "failed"
    assert REFUSAL not in [finding.kind for finding in outcome.findings]


def test_a_wait_that_times_out_aborts_the_group_and_frees_the_stream(expect):
    expect("passed", None, """
        from datetime import timedelta
        dist.all_reduce(total := torch.ones(2, device=device), group=(impatient := dist.new_group()))
        errors = []
        for _ in range(2 if rank == 0 else 0):
            try:
                dist.all_reduce(total, group=impatient, async_op=True).wait(timedelta(seconds=0.1))
            except dist.DistBackendError as error:
                errors.append(str(error))
        torch.cuda.synchronize()
        dist.barrier()
        assert rank or ("timeout" in errors[0] and "aborted" in errors[1]), errors
    """)  # fmt: skip


def test_the_nan_check_asserts_on_the_rank_that_has_one(cluster):
    outcome = cluster(f"""
        os.environ["TORCH_NCCL_NAN_CHECK"] = "Yes"
        {INIT}, device_id=device)
        dist.broadcast(torch.full((2,), torch.nan if rank else 1.0, device=device), src=0)  # only the root's is read
        dist.all_reduce(torch.tensor([1.0, torch.nan if rank else 1.0], device=device))
        dist.barrier()
    """)
    (finding,) = outcome.findings
    assert "device-side assert triggered" in outcome.output
    assert (finding.kind, finding.ranks, finding.message.split()[0]) == (REFUSAL, (1,), "all_reduce")


MISREAD = {
    "columns are reduced as they lie": """
        table = torch.arange(8.0, device=device).view(2, 4)
        dist.reduce_scatter_tensor(mine := torch.empty(2, device=device), table[:, :2])  # cause
        assert mine.tolist() == [[0, 2], [4, 6]][rank]
    """,
    "a transposed table is scattered as it lies": """
        pieces = [torch.arange(4.0, device=device).view(2, 2).t()] * world
        dist.scatter(mine := torch.empty(2, 2, device=device), None if rank else pieces, src=0)  # cause
        assert rank == 0 or mine.tolist() == [[0, 1], [2, 3]]
    """,
    "gathering into a column overwrites its neighbours": """
        table = torch.zeros(2, world, device=device)
        dist.gather(torch.ones(2, device=device), None if rank else list(table.unbind(1)), dst=0)  # cause
        assert rank or table.tolist() == [[1, 1], [1, 0]]
    """,
    "an expanded tensor is not read past its end": """
        dist.reduce_scatter_tensor(torch.empty(64, device=device), torch.ones(1, device=device).expand(128))  # cause
    """,
}


@pytest.mark.parametrize("name", MISREAD)
def test_strides_that_torch_does_not_check_get_a_warning(expect, name):
    expect("passed", "strided-collective", MISREAD[name])


def test_more_buffers_than_members_get_a_warning(expect):
    expect("passed", "collective-mismatch", """
        buffers = [torch.zeros(1, device=device) for _ in range(world + 1)]
        dist.all_gather(buffers, torch.full((1,), rank + 1.0, device=device))  # cause
        assert torch.cat(buffers)[:world].tolist() == [1, 2]
    """)  # fmt: skip


@pytest.mark.parametrize("size", [2, 1 << 21], ids=["buffered", "large"])
@pytest.mark.parametrize(("batched", "single"), [("isend", "recv"), ("irecv", "send")])
def test_a_batched_call_never_meets_a_single_one(expect, size, batched, single):
    outcome = expect("hung", "send-recv-deadlock", f"""
        dist.all_reduce(value := torch.ones({size}, device=device))
        if rank:
            dist.batch_isend_irecv([dist.P2POp(dist.{batched}, value, 0)])[0].wait()
        else:
            dist.{single}(value, 1)  # cause
        value.sum().item()
    """)  # fmt: skip
    assert "different communicators" in outcome.findings[0].message
