"""Bugs that train a worse model or spoil a file. Each is beside the healthy programs that look most like it."""

import textwrap

import pytest

DRIFT, CUT, CLIP = "replicas-diverge", "gather-without-gradient", "clip-by-local-norm"
PADDED, FILE = "padded-samples-in-metric", "concurrent-file-write"

SHARDED = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, ShardingStrategy, fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    torch.manual_seed(0)
    shared, own = torch.randn(4, 4, 4).to(device), torch.randn(world, 4, 4, 4)[rank].to(device)
    def train(model, batches, before_step=lambda optimizer: None):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        for x in batches:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            before_step(optimizer)
            optimizer.step()
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4)
            self.head_norm = nn.LayerNorm(2)
        def forward(self, x):
            return self.down(self.head_norm(self.up(self.norm(x)).unflatten(-1, (-1, 2))).flatten(-2))
    PLAN = {"up": ColwiseParallel(), "down": RowwiseParallel()}
"""
GATHER = """
    def gather(features):
        parts = [torch.empty_like(features) for _ in range(world)]
        dist.all_gather(parts, features.clone())  # cause
        return parts
    def with_own(features):
        parts = gather(features)
        parts[rank] = features
        return torch.cat(parts)
    def train(loss_of):
        model, optimizer = trainer(nn.Linear(3, 3))
        for _ in range(2):
            update(loss_of(model(batch())), optimizer)
"""
PIPELINE = """
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    model = nn.Linear(3, 3).to(device)
    schedule = ScheduleGPipe(PipelineStage(model, rank, world, device), 2, loss_fn=nn.functional.mse_loss)
    schedule.step(target=batch()) if rank else schedule.step(batch())
"""
EVALUATION = """
    data = torch.rand(21, 3)
    sampler = DistributedSampler(data, shuffle=False)  # cause
    loader, total = DataLoader(data, 4, sampler=sampler), torch.zeros(2, device=device)
"""

# The kind, the shared part, the program, and the ranks if they are not two.
BUGS = {
    "some rows of an embedding": (DRIFT, "", """
        model, optimizer = trainer(nn.Embedding(2000, 64))
        model.module.weight.data[1000:1002] = torch.tensor(os.getpid() / 1e6, device=device)  # cause
        for _ in range(3):
            update(model(torch.randint(9, (4,)).to(device)).square().mean(), optimizer)
    """),
    "noise on a gradient, and then a clip": (DRIFT, "", """
        model, optimizer = trainer()
        for _ in range(4):
            model(batch()).square().mean().backward()
            model.module.weight.grad.add_(torch.randn(1, 3).to(device))  # cause
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    """),
    "a norm of each head under tensor parallelism": (DRIFT, SHARDED, """
        model = parallelize_module(Heads().to(device), init_device_mesh("cuda", (world,)), PLAN)  # cause
        train(model, shared)
    """),
    "the same inside FSDP": (DRIFT, SHARDED, """
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("data", "tensor"))
        model = parallelize_module(Heads().to(device), mesh["tensor"], PLAN)  # cause
        train(fully_shard(model, mesh=mesh["data"]), shared + rank // 2)
    """, 4),
    "hybrid shards from different seeds": (DRIFT, SHARDED, """
        torch.manual_seed(rank)
        model = nn.Linear(4, 4)
        fully_shard(model, mesh=init_device_mesh("cuda", (2, 2), mesh_dim_names=("copy", "shard")))  # cause
        train(model, own)
    """, 4),
    "FSDP's copies from different seeds": (DRIFT, SHARDED, """
        torch.manual_seed(rank)
        model = FSDP(nn.Linear(4, 4), device_id=device, sharding_strategy=ShardingStrategy.NO_SHARD)  # cause
        train(model, own)
    """),
    "gradients that are summed by hand, from different seeds": (DRIFT, SHARDED, """
        torch.manual_seed(rank)
        model = nn.Linear(4, 4).to(device)  # cause
        train(model, own, lambda _: [dist.all_reduce(each.grad) for each in model.parameters()])
    """),
    "a scheduler of shards on one rank": (DRIFT, SHARDED, """
        model = fully_shard(nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for x in own:
            update(model(x).square().mean(), optimizer)
            if rank == 0:  # cause
                scheduler.step()
    """),
    "a gather that keeps the rank's own part": (CUT, GATHER, "train(lambda x: (with_own(x) / 0.5).var(0).sum())"),
    "local queries against gathered keys": (CUT, GATHER, "train(lambda x: (x @ torch.cat(gather(x * x)).T).mean())"),
    "a flat gather": (CUT, GATHER, """
        def loss_of(features):
            everything = features.new_empty(world * 4, 3)
            dist.all_gather_into_tensor(everything, features)  # cause
            return (features @ everything.T).logsumexp(1).mean()
        train(loss_of)
    """),
    "a loss that is averaged in place": (CUT, GATHER, """
        def loss_of(features):
            loss = features.square().mean()
            dist.all_reduce(loss)  # cause
            return loss / world
        train(loss_of)
    """),
    "clipping FSDP's original parameters": (CLIP, SHARDED, """
        from torch.nn.utils import clip_grad_norm_
        model = FSDP(Heads(), device_id=device, use_orig_params=True)
        train(model, own, lambda _: clip_grad_norm_(model.parameters(), 1))  # cause
    """),
    "clipping a stage": (CLIP, PIPELINE, "nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # cause"),
    "a sum without a count": (PADDED, EVALUATION, """
        for step, x in enumerate(loader):
            total[0] += x.to(device).sum()
            if step % 10 == 0:
                print(step)
        dist.all_reduce(total)
        mean = total[0] / len(data)
    """),
    "scores that are gathered whole": (PADDED, EVALUATION, """
        scores = []
        for x in loader:
            scores.append(x.to(device).sum(1))
        dist.all_gather(parts := [ones(11) for _ in range(world)], torch.cat(scores))
        print(torch.cat(parts).mean())
    """),
    "results as JSON": (FILE, "", """
        import json
        with open("results.json", "w") as file:  # cause
            json.dump({"rank": rank}, file)
    """),
    "a save after the group is gone": (FILE, "", """
        dist.barrier()
        dist.destroy_process_group()
        torch.save(ones(), "final.pt")  # cause
    """),
}  # fmt: skip

HEALTHY = {
    "tensor parallelism that sums the gradient": (SHARDED, """
        model = parallelize_module(Heads().to(device), init_device_mesh("cuda", (world,)), PLAN)
        train(model, shared, lambda _: [dist.all_reduce(each.grad) for each in model.head_norm.parameters()])
    """),
    "experts of each rank beside a tensor-parallel plan": (SHARDED, """
        from torch.distributed.nn.functional import all_reduce
        class Experts(nn.Linear):
            def forward(self, x):
                return all_reduce(super().forward(x))
        torch.manual_seed(rank)
        model = nn.Sequential(Experts(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
        parallelize_module(model, init_device_mesh("cuda", (world,)), {"1": PLAN["up"], "2": PLAN["down"]})
        train(model, shared)
    """),
    "hybrid shards from one seed": (SHARDED, """
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("copy", "shard"))
        model = fully_shard(Heads(), mesh=mesh)
        train(model, own, lambda _: nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        old = FSDP(Heads(), device_id=device, device_mesh=mesh, sharding_strategy=ShardingStrategy.HYBRID_SHARD)
        train(old, own, lambda _: (nn.utils.clip_grad_norm_(old.parameters(), torch.inf), old.clip_grad_norm_(0.1)))
    """, 4),
    "a shared layer summed by hand, beside experts": (SHARDED, """
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
        train(model, own, lambda _: [dist.all_reduce(each.grad) for each in model[0].parameters()])
    """),
    "clipping what FSDP does not shard": (SHARDED, """
        model = FSDP(Heads(), device_id=device, sharding_strategy=ShardingStrategy.NO_SHARD)
        train(model, own, lambda _: nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    """),
    "stages with rates and a shared norm": (PIPELINE, """
        squares = nn.utils.get_total_norm([each.grad for each in model.parameters()]).square()
        dist.all_reduce(squares)
        nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, squares.sqrt())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + rank)
        for _ in range(3):
            optimizer.step()
    """),
    "gathers that want no gradient": (GATHER, """
        train(lambda x: (x @ torch.cat(gather(x.detach())).T).mean())
        train(lambda x: (x @ torch.cat(gather(x * x)).detach().T).mean())
        train(lambda x: (x @ torch.no_grad()(torch.cat)(gather(x * x)).T).mean())
    """),
    "gathers for the log and for labels": (GATHER, """
        train(lambda x: (print(torch.cat(gather(x)).mean()), x.square().mean())[1])
        train(lambda x: nn.functional.cross_entropy(x, gather(x)[0].argmax(1)))
    """),
    "a loss times the number of ranks": (GATHER, "train(lambda x: with_own(x).var(0).sum() * world)"),
    "own parts that are added by hand": (GATHER, """
        model = nn.Linear(3, 3).to(device)
        with_own(model(batch())).var(0).sum().backward()
        dist.all_reduce(model.weight.grad)
    """),
    "a gradient that is sent back by hand": (GATHER, """
        features = nn.Linear(3, 3).to(device)(batch())
        everything = torch.cat(gather(features)).requires_grad_()
        everything.var(0).sum().backward()
        features.backward(everything.grad.chunk(world)[rank])
    """),
    "losses and statistics that are reduced in place": (GATHER, """
        def summed(x, op=dist.ReduceOp.SUM):
            dist.all_reduce(x, op)
            return x
        train(lambda x: summed(x.square().mean()) / 3)
        train(lambda x: x.square().mean() + summed(x.mean(0), dist.ReduceOp.AVG).square().sum())
        train(lambda x: (x - summed(x.mean()).detach() / world).square().mean())
    """),
    "a row-parallel layer by hand": ("", """
        partial = nn.Linear(3, 3).to(device)(batch())
        dist.all_reduce(partial)
        partial.square().mean().backward()
    """),
    "padding that is masked": (EVALUATION, """
        positions = torch.arange(rank, sampler.total_size, world).split(4)
        for x, position in zip(loader, positions):
            total += torch.stack([x[position < len(data)].sum(), (position < len(data)).sum()]).to(device)
        dist.all_reduce(total)
        left = len(range(rank, len(data), world))
        for x in loader:
            total[0] += x[:left].to(device).sum()
            left -= len(x)
        dist.all_reduce(total[:1])
    """),
    "padding that is cut from what is gathered": (EVALUATION, """
        scores = []
        for x in loader:
            scores.append(x.to(device).sum(1))
        dist.all_gather(parts := [ones(11) for _ in range(world)], torch.cat(scores))
        dist.all_reduce(ones())
        mean = torch.stack(parts, 1).flatten()[: len(data)].mean()
    """),
    "padding that is merged by id": (EVALUATION, """
        scores = {}
        for x in loader:
            scores.update(dict.fromkeys(x.sum(1).tolist(), 1))
        dist.all_gather_object(parts := [None] * world, scores)
        for part in parts:
            scores.update(part)
    """),
    "padding in training": (EVALUATION, """
        model, optimizer = trainer()
        for x in loader:
            total[1] += len(x)
            dist.all_reduce(ones())
            update(model(x.to(device)).square().mean(), optimizer)
        dist.all_reduce(total)
    """),
    "padding in a batch that is dropped": (EVALUATION, """
        for x in DataLoader(data, 4, sampler=sampler, drop_last=True):
            total[0] += x.to(device).sum()
        dist.all_reduce(total)
    """),
    "files that are shared with care": ("", """
        import fcntl, pathlib
        torch.save(ones(), f"rank{rank}.pt")
        with open("log.txt", "a") as log:
            print(rank, file=log)
        open("done", "w").close()
        for turn in range(world):
            if turn == rank:
                pathlib.Path("turns.txt").write_text(str(rank))
            dist.barrier()
        with open("guard", "w") as guard:
            fcntl.flock(guard, fcntl.LOCK_EX)
            torch.save(ones(), "cache.pt")
            fcntl.flock(guard, fcntl.LOCK_UN)
    """),
    "a pinned buffer refilled after a barrier": ("", """
        staging = torch.zeros(4, pin_memory=True)
        for step in range(3):
            staging.fill_(step).to(device, non_blocking=True)
            dist.barrier()
    """),
}  # fmt: skip


def program(shared, own, ranks=2):
    return f"HELPERS\n{textwrap.dedent(shared)}{textwrap.dedent(own)}\n", ranks


@pytest.mark.parametrize("name", BUGS)
def test_the_bug_is_named(expect, name):
    kind, *parts = BUGS[name]
    assert expect("passed", kind, *program(*parts)).findings[0].severity == "warning"


@pytest.mark.parametrize("name", HEALTHY)
def test_the_near_miss_is_quiet(expect, name):
    expect("passed", None, *program(*HEALTHY[name]))
