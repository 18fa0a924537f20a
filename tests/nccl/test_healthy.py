"""Near misses. None of these may be accused of anything."""

import pytest

HEALTHY = {
    "with device_id, a batched send meets a plain receive": """
        dist.init_process_group("nccl", os.environ["STORE"], rank=rank, world_size=world, device_id=device)
        value = torch.full((2,), float(rank), device=device)
        if rank == 1:
            dist.batch_isend_irecv([dist.P2POp(dist.isend, value, 0)])[0].wait()
        elif rank == 0:
            dist.recv(value, 1)
            assert value.tolist() == [1, 1]
    """,
    "tensors that are permuted alike": """
        block = torch.arange(6.0, device=device).view(2, 3).t()
        dist.scatter(mine := torch.empty_like(block), None if rank else [block] * world, src=0)
        assert torch.equal(mine, block)
        dist.all_reduce_coalesced([mine])
        assert torch.equal(mine, block * world)
    """,
    "debug mode": """
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", os.environ["STORE"], rank=rank, world_size=world)
        HELPERS
        model, optimizer = trainer()
        for _ in range(2):
            update(model(torch.full((4, 3), float(rank), device=device)).sum(), optimizer)
        dist.all_gather_object(names := [None] * world, "x" * rank)
        dist.all_gather([ones(size + 1) for size in range(world)], ones(rank + 1))
        dist.barrier()
        assert names[1] == "x"
    """,
    "DDP's built-in hooks": """
        HELPERS
        for hook in (dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS):
            model, _ = trainer()
            model._register_builtin_comm_hook(hook)
            model(torch.full((1, 3), float(rank), device=device)).sum().backward()
            assert abs(model.module.weight.grad[0, 0].item() - (world - 1) / 2) < 0.01
    """,
    "a group that shrinks": """
        dist.init_process_group("nccl", os.environ["STORE"], rank=rank, world_size=world, device_id=device)
        dist.barrier()
        if rank > 0 and hasattr(dist, "shrink_group"):
            dist.shrink_group([0])
            dist.all_reduce(total := torch.tensor([rank], device=device))
            assert (dist.get_rank(), total.item()) == (rank - 1, sum(range(world)))
    """,
    "the profiler's events": """
        HELPERS
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(ones(3))
            dist.all_to_all_single(ones(6), ones(6))
            dist.barrier()
        events = [event for event in profile.events() if event.name.startswith("nccl:")]
        assert [event.name[5:] for event in events] == ["all_reduce", "all_to_all", "all_reduce_barrier"], events
        assert [event.input_shapes for event in events[:2]] == [[[3]], [[6]]] and events[0].is_async
    """,
    "one collective from both arms": """
        HELPERS
        for root in range(world):
            if rank == root:
                dist.broadcast(torch.rand(3, device=device), src=root)
            else:
                dist.broadcast(torch.rand(3, device=device) * 0, src=root)
    """,
    "one collective either side of a return": """
        def share(value):
            if rank == 0:
                dist.all_reduce(value)
                return value
            other = torch.rand_like(value)
            dist.all_reduce(other)
        share(torch.rand(3, device=device))
    """,
    "rank 0 goes first, and logs alone": """
        if rank != 0:
            dist.barrier()
        print("preparing")
        if rank == 0:
            dist.barrier()
            print("done")
    """,
    "a slow rank": """
        HELPERS
        dist.barrier()
        if rank == 0:
            time.sleep(2.5)
        dist.all_reduce(total := ones())
        assert total.tolist() == [world] * 2
    """,
    "a rank that has finished while the others go on": """
        HELPERS
        pair = dist.new_group([0, 1])
        dist.barrier()
        if rank < 2:
            time.sleep(2 * rank)
            dist.all_reduce(ones(), group=pair)
        dist.destroy_process_group()
    """,
    "a thread makes the call that the others wait for": """
        import threading
        control = dist.new_group(backend="gloo")
        def later():
            time.sleep(2)
            dist.barrier(control)
        if rank == 0:
            (thread := threading.Thread(target=later)).start()
        else:
            dist.barrier(control)
        dist.barrier()
    """,
    "a rank waits on a file after posting": """
        HELPERS
        dist.barrier()
        work = dist.all_reduce(total := ones(9000), async_op=True)
        while rank == 0 and not os.path.exists("done"):
            time.sleep(0.01)
        work.wait()
        assert total[0].item() == world
        open("done", "w").close()
    """,
    "asynchronous calls on two groups in any order": """
        HELPERS
        groups = [dist.new_group(), dist.new_group()]
        for group in groups:
            dist.barrier(group)
        for work in [dist.all_reduce(ones(), group=group, async_op=True) for group in groups[:: -1 if rank else 1]]:
            work.wait()
    """,
    "a flag for who still has data": """
        for _ in range(2 + rank):
            dist.all_reduce(flag := torch.ones(1, device=device))
            if flag.item() < world:
                break
        else:
            dist.all_reduce(torch.zeros(1, device=device))
    """,
    "a pipeline, and a ring by parity": """
        HELPERS
        for _ in range(3):
            if rank > 0:
                dist.recv(ones(), rank - 1)
            if rank < world - 1:
                dist.send(ones(), rank + 1)
        for call in (dist.send, dist.recv)[:: 1 if rank == 0 else -1]:
            call(ones(), (rank + (1 if call is dist.send else -1)) % world)
    """,
    "each rank its own files": """
        for name in [f"part{number}" for number in range(rank, 6, world)]:
            dist.all_reduce(torch.tensor(len(name), device=device))
    """,
    "accumulation, evaluation and an averaged copy on rank 0": """
        HELPERS
        model, optimizer = trainer()
        for _ in range(5):
            with model.no_sync():
                model(batch()).sum().backward()
            update(model(batch()).square().mean(), optimizer)
            if rank == 0:
                model.module(batch())
        if rank == 0:
            model.module.load_state_dict(nn.Linear(3, 1).state_dict())
        dist.destroy_process_group()
    """,
    "the inner module, with gradients averaged by hand": """
        HELPERS
        model, optimizer = trainer()
        for _ in range(4):
            optimizer.zero_grad()
            model.module(batch()).sum().backward()
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
            optimizer.step()
    """,
    "local SGD": """
        HELPERS
        model, optimizer = trainer()
        for step in range(1, 12):
            with model.no_sync():
                update(model(batch()).square().mean(), optimizer)
            for parameter in model.parameters() if step % 4 == 0 else ():
                dist.all_reduce(parameter.data, dist.ReduceOp.AVG)
    """,
    "set_epoch, and a validation sampler without it": """
        HELPERS
        model, optimizer = trainer()
        data = torch.arange(72.0).view(24, 3) / 72
        train, held_out = (DataLoader(data, 4, sampler=DistributedSampler(data)) for _ in range(2))
        next(iter(train))
        for epoch in range(3):
            train.sampler.set_epoch(epoch)
            for x in train:
                update(model(x.to(device)).square().mean(), optimizer)
            with torch.no_grad():
                for x in held_out:
                    model(x.to(device))
    """,
    "one grid, and each rank its own labels": """
        HELPERS
        model, optimizer = trainer()
        grid = torch.eye(3, device=device)
        for _ in range(3):
            update((model(grid) - torch.randn(3, 1).to(device)).square().mean(), optimizer)
    """,
    "no set_device, and every device named": """
        dist.init_process_group("nccl", os.environ["STORE"], rank=rank, world_size=world)
        dist.barrier()
        dist.all_reduce(torch.ones(2, device=device))
        dist.barrier()
    """,
    "only the last of several is waited for": """
        HELPERS
        tensors = [ones(), ones(), ones()]
        [dist.all_reduce(tensor, async_op=True) for tensor in tensors[:2]][-1].wait()
        dist.all_reduce(tensors[2], async_op=True)
        print(tensors[0] + tensors[1])
        torch.cuda.synchronize()
        print(tensors[2])
    """,
    "owners in turn, and a class for each role": """
        for owner in range(world):
            if rank == owner:
                dist.all_reduce(torch.rand(2, device=device))
            else:
                dist.all_reduce(torch.rand(2, device=device) * 0)
        class Leader:
            def run(self):
                dist.all_reduce(torch.rand(2, device=device))
        class Follower:
            def run(self):
                dist.all_reduce(torch.randn(2, device=device))
        (Follower() if rank else Leader()).run()
    """,
    "a group destroyed and made again": """
        for _ in range(2 if rank < 2 else 0):
            dist.barrier(group := dist.new_group([0, 1], use_local_synchronization=True))
            dist.destroy_process_group(group)
            time.sleep(1.5 * rank)
    """,
    "a timeout that the program catches": """
        from datetime import timedelta
        impatient = dist.new_group(backend="gloo", timeout=timedelta(seconds=2))
        dist.barrier()
        if rank == 0:
            try:
                dist.barrier(impatient)
            except RuntimeError:
                pass
        dist.barrier()
    """,
    "groups of members only, with local synchronisation": """
        if rank < 2:
            dist.barrier(dist.new_group([0, 1], use_local_synchronization=True))
        dist.barrier()
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_program_is_left_alone(expect, name):
    expect("passed", None, HEALTHY[name], ranks=3)


def test_gloo_may_free_tensors_while_the_next_call_is_queued(expect):
    """Its thread then wants the GIL and holds the queue's lock, which the caller wants."""
    source = """
        on_gloo = dist.new_group(backend="gloo")
        for step in range(100):
            for _ in range(4):
                dist.all_reduce(torch.ones(2), group=on_gloo, async_op=True)
            dist.all_reduce(total := torch.ones(2, device=device), group=on_gloo)
            dist.barrier(on_gloo)
        assert total.tolist() == [world, world]
    """
    expect("passed", None, source)


def test_a_long_wait_keeps_no_tensor_alive(expect):
    """Otherwise the peak of memory would depend on which rank is slower."""
    source = """
        import gc
        def step():
            total = torch.ones(1000, device=device)
            time.sleep(rank)
            dist.all_reduce(total)
            return total.sum().item()
        step()
        gc.collect()
        gc.disable()
        before = torch.cuda.memory_allocated()
        step()
        assert torch.cuda.memory_allocated() == before
    """
    expect("passed", None, source)
