def test_the_three_functions_on_two_ranks(run):
    result = run(
        """
        import io, os, warnings
        import torch
        import torch.distributed as dist
        from torch import nn
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, fully_shard
        from drygpu import load_state, place, unwrap
        from drygpu.placement import CheckpointMismatch, NotMovedWarning

        warnings.simplefilter("error", NotMovedWarning)
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
        torch.manual_seed(0)

        model = nn.Linear(2, 2)
        model.hidden = [nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)]
        held = list(model.hidden)
        optimizer = torch.optim.Adam([*model.parameters(), *held])

        def step(x):
            (model(x) * model.hidden[0] * model.hidden[1]).sum().backward()
            optimizer.step()

        step(torch.ones(2))
        place([model, optimizer], device)
        step(place(torch.ones(2), device))
        assert all(new is old and new.device == new.grad.device == device for new, old in zip(model.hidden, held))

        wrapped = nn.parallel.DistributedDataParallel(model)
        assert unwrap(wrapped) is model
        file = io.BytesIO()
        torch.save(wrapped.state_dict(), file)
        file.seek(0)
        plain = nn.Linear(2, 2)
        sharded = load_state(FSDP(plain, device_id=device), file)
        assert unwrap(sharded) is plain
        assert torch.equal(sharded.state_dict()["weight"], model.weight)

        def local(model):
            return [getattr(weight, "to_local", weight.detach)().clone() for weight in model.parameters()]

        second = fully_shard(nn.Linear(2, 2).to(device))
        for target in sharded, second, FSDP(nn.Linear(2, 2), device_id=device, use_orig_params=True), wrapped:
            place(target, device)
            target(torch.ones(1, 2, device=device)).sum().backward()
            before = local(target)
            state = {name: value + 1 for name, value in target.state_dict().items()}
            try:
                load_state(target, {**state, "surplus": torch.ones(1)})
            except CheckpointMismatch:
                assert all(map(torch.equal, local(target), before))
            else:
                raise AssertionError("a surplus key was accepted")
            load_state(target, state)
            assert all(torch.equal(new, old + 1) for new, old in zip(local(target), before))
            target(torch.ones(1, 2, device=device)).sum().backward()
        dist.destroy_process_group()
        """,
        ranks=2,
    )
    assert result.status == 0, result.stderr
