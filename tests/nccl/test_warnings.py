"""Runs that pass and are wrong."""

import pytest

BYPASS, LATE, DRIFT = "forward-bypasses-ddp", "parameter-after-wrap", "replicas-diverge"
ORDER, SAME = "collective-order", "identical-batches"

WARNINGS = {
    "a method of the inner module": (BYPASS, """
        HELPERS
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.Linear(3, 1)
            def loss(self, x):
                return self.body(x).square().mean()
        model, optimizer = trainer(Net())
        for _ in range(3):
            loss = model.module.loss(batch())  # cause
            update(loss, optimizer)
    """),
    "the wrapper is made and not used": (BYPASS, """
        HELPERS
        net = nn.Linear(3, 1)
        model, optimizer = trainer(net)
        for _ in range(3):
            update(net(batch()).square().mean(), optimizer)  # cause
        dist.destroy_process_group()
    """),
    "a head added after the wrap": (LATE, """
        HELPERS
        model, _ = trainer(nn.Sequential(nn.Linear(3, 3)))
        model.module.append(nn.Linear(3, 1).to(device))  # cause
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            update(model(batch()).square().mean(), optimizer)
    """),
    "a layer unfrozen after the wrap": (LATE, """
        HELPERS
        model, optimizer = trainer(nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 1)))
        for step in range(5):
            if step == 2:
                for parameter in model.parameters():
                    parameter.requires_grad = True  # cause
            update(model(batch()).square().mean(), optimizer)
    """),
    "every step under no_sync": (DRIFT, """
        HELPERS
        model, optimizer = trainer()
        for _ in range(3):
            with model.no_sync():  # cause
                update(model(batch()).square().mean(), optimizer)
    """),
    "weights loaded on rank 0 after the wrap": (DRIFT, """
        HELPERS
        model, optimizer = trainer()
        if rank == 0:  # cause
            model.module.load_state_dict(nn.Linear(3, 1).state_dict())
        for _ in range(3):
            update(model(batch()).square().mean(), optimizer)
    """),
    "two reductions swapped between the arms": (ORDER, """
        loss, hits = torch.rand(1, device=device), torch.rand(1, device=device)
        if rank == 0:  # cause
            dist.all_reduce(loss)
            dist.all_reduce(hits)
        else:
            dist.all_reduce(hits)
            dist.all_reduce(loss)
    """),
    "metrics in the order in which they came": (ORDER, """
        metrics = {name: 1.0 for name in (["loss", "recall"] if rank else ["recall", "loss"])}
        def mean(number):
            dist.all_reduce(total := torch.tensor(number, device=device))
            return total.item() / world
        for name, value in metrics.items():  # cause
            metrics[name] = mean(value)
    """),
    "the same in a comprehension": (ORDER, """
        metrics = {name: 1.0 for name in (["loss", "recall"] if rank else ["recall", "loss"])}
        def mean(number):
            dist.all_reduce(total := torch.tensor(number, device=device))
            return total.item() / world
        means = {name: mean(value) for name, value in metrics.items()}  # cause
    """),
    "a training step meets a validation step": (ORDER, """
        for _ in range(2 + rank):  # cause
            dist.all_reduce(torch.rand(1, device=device))
        for _ in range(3 - rank):
            dist.all_reduce(torch.randn(1, device=device))
    """),
    "a result read before its wait": ("collective-not-awaited", """
        HELPERS
        dist.all_reduce(total := ones(), async_op=True)  # cause
        dist.all_reduce(ones(), async_op=True)
        print(total / world)
    """),
    "small sends before the receives": ("send-recv-deadlock", """
        HELPERS
        for _ in range(3):
            dist.send(ones() * rank, 1 - rank)  # cause
            dist.recv(got := ones(), 1 - rank)
            assert got.tolist() == [1 - rank] * 2
    """),
    "each rank makes only its own group": ("collective-on-some-ranks", """
        HELPERS
        group = dist.new_group([rank])  # cause
        dist.all_reduce(ones(), group=group)
    """),
    "a constant made before set_device": ("crowded-gpu", """
        weights = torch.ones(100).cuda()  # cause
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", os.environ["STORE"], rank=rank, world_size=world)
        dist.all_reduce(weights.to(device))
    """),
    "a checkpoint from rank 0": ("load-without-map-location", """
        if rank == 0:
            torch.save(torch.ones(9, device=device), "weights.pt")
        dist.barrier()
        weights = torch.load("weights.pt").to(device)  # cause
    """),
    "no set_epoch": ("sampler-without-set-epoch", """
        HELPERS
        model, optimizer = trainer()
        data = torch.arange(48.0).view(16, 3) / 48
        loader = DataLoader(data, 4, sampler=DistributedSampler(data))
        def train():
            for x in loader:
                update(model(x.to(device)).square().mean(), optimizer)
        for epoch in range(2):  # cause
            train()
    """),
    "no sampler": (SAME, """
        HELPERS
        model, optimizer = trainer()
        loader = DataLoader(torch.arange(48.0).view(16, 3) / 48, 4)  # cause
        for x in loader:
            update(model(x.to(device)).square().mean(), optimizer)
    """),
    "one seed for all": (SAME, """
        HELPERS
        torch.manual_seed(7)  # cause
        model, optimizer = trainer()
        for _ in range(3):
            update(model(batch()).square().mean(), optimizer)
    """),
    "forward, called by name": (BYPASS, """
        HELPERS
        class Trainer:
            def __init__(self, net):
                self.net = net.to(device)
                self.ddp = DDP(self.net)  # cause
                self.opt = torch.optim.SGD(self.net.parameters(), lr=.1)
            def step(self):
                out = self.net.forward(batch())  # cause
                update(out.square().mean(), self.opt)
        t = Trainer(nn.Linear(3, 1))
        for _ in range(3): t.step()
    """),
    "updates by hand": (BYPASS, """
        HELPERS
        model, _ = trainer()
        for _ in range(3):
            model.module(batch()).square().mean().backward()  # cause
            with torch.no_grad():
                for p in model.parameters():
                    p -= .1 * p.grad
                    p.grad = None
        dist.destroy_process_group()
    """),
    "every second step goes round": (BYPASS, """
        HELPERS
        model, opt = trainer()
        for _ in range(4):
            update(model(batch()).square().mean(), opt)
            update(model.module(batch()).abs().mean(), opt)  # cause
        dist.destroy_process_group()
    """),
    "a head on the wrapper": (LATE, """
        HELPERS
        model, _ = trainer(nn.Sequential(nn.Linear(3, 3)))
        model.head = nn.Linear(3, 1).to(device)  # cause
        opt = torch.optim.SGD(model.parameters(), lr=.1)
        for _ in range(4):
            update(model.head(model(batch())).square().mean(), opt)
        dist.destroy_process_group()
    """),
    "noise on the gradients, after a harmless clip": (DRIFT, """
        HELPERS
        model, optimizer = trainer()
        def unused():
            model.apply(lambda layer: nn.init.normal_(layer.weight))
        for _ in range(4):
            optimizer.zero_grad()
            model(batch()).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for weight in model.parameters():
                weight.grad.add_(torch.randn_like(weight.grad))  # cause
            optimizer.step()
    """),
    "a schedule on each rank's own loss": (DRIFT, """
        HELPERS
        model, optimizer = trainer()
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        for step in range(6):
            update(model(batch()).square().mean(), optimizer)
            loss = torch.tensor(9.0 - step * rank)
            schedule.step(loss.item())  # cause
    """),
    "a learning rate from the rank": (DRIFT, """
        HELPERS
        model, _ = trainer()
        rate = 0.1 * (rank + 1)  # cause
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        for step in range(4):
            update(model(batch()).square().mean(), optimizer)
    """),
    "a step that one rank leaves out": (DRIFT, """
        HELPERS
        model, optimizer = trainer()
        for step in range(6):
            optimizer.zero_grad()
            model(batch()).square().mean().backward()
            if torch.tensor([step, rank]).sum().item() != 1 - 9 * (rank == 0):  # cause
                optimizer.step()
    """),
    "a new head's weights drawn after the wrap": (DRIFT, """
        HELPERS
        def initialise(layer):
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
        nn.Linear(2, 2).apply(initialise)
        model, optimizer = trainer()
        model.apply(initialise)  # cause
        for step in range(3):
            update(model(batch()).square().mean(), optimizer)
    """),
}  # fmt: skip


def test_the_advice_for_a_crowded_gpu_leads_to_the_setting(expect):
    (finding,) = expect("passed", "crowded-gpu", """
        settings = {"teacher": "cuda:0"}
        teacher = nn.Linear(2, 2).to(settings["teacher"])  # cause
        dist.barrier()
    """).findings  # fmt: skip
    assert finding.fix.startswith("`settings['teacher']` is GPU 0")
    assert "set_device" not in finding.fix
    assert [place.line for place in finding.related] == [finding.cause.line - 1]


@pytest.mark.parametrize("name", WARNINGS)
def test_a_silent_bug_gets_a_warning(expect, name):
    kind, source = WARNINGS[name]
    assert expect("passed", kind, source).findings[0].severity == "warning"


def test_compiled_ddp_gets_no_warning_and_a_reset_after_the_wrap_is_named(run):
    result = run(
        """
        import os, warnings, torch
        from torch.nn.parallel import DistributedDataParallel
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.distributed.init_process_group("nccl")
        warnings.filterwarnings("error", message=".*global hooks")
        model = torch.compile(DistributedDataParallel(torch.nn.Linear(2, 2).cuda()), backend="eager")
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model(torch.randn(4, 2, device="cuda")).sum().backward()
            optimizer.step()
        untrained = DistributedDataParallel(torch.nn.Linear(2, 2).cuda())
        untrained.module.reset_parameters()
        torch.distributed.destroy_process_group()
        """,
        ranks=2,
    )
    assert result.status == 0, result.stderr
    assert [(each["kind"], each["cause"]["line"]) for each in result.findings] == [("replicas-diverge", 12)]
