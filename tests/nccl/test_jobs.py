"""Jobs as they are really started, under `drygpu run`."""

FORKING = """
    import multiprocessing, os, socket, sys
    import torch, torch.distributed as dist

    def start(worker, ranks, *arguments):
        context = multiprocessing.get_context("fork")
        processes = [context.Process(target=worker, args=(rank, *arguments)) for rank in range(ranks)]
        for process in processes:
            process.start()
        return processes

    def free_port():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            return probe.getsockname()[1]

    def join(rank, port, backend="nccl"):
        torch.cuda.set_device(rank)
        dist.init_process_group(backend, f"tcp://localhost:{port}", rank=rank, world_size=2)
"""


def test_jobs_side_by_side_and_in_turn_keep_apart_and_listen_on_loopback_only(run):
    result = run(
        FORKING
        + """
    import psutil

    def worker(rank, port, value):
        for again in range(2):
            if again:
                dist.init_process_group("nccl", f"file://{os.getcwd()}/store{value}", rank=rank, world_size=2)
            else:
                join(rank, port, "cpu:gloo,cuda:nccl")
            for _ in range(20):
                dist.all_reduce(total := torch.full((3000,), value, device="cuda"))
                assert total.unique().tolist() == [2 * value]
            listening = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}
            assert listening <= {"127.0.0.1"} and (listening or again), listening
            dist.barrier()
            dist.destroy_process_group()
        print("ok")

    ports = [free_port(), free_port()]
    for value in (1, 10):
        for process in start(worker, 2, ports[0], value) + start(worker, 2, ports[1], value + 1):
            process.join()
    """
    )
    assert (result.status, result.stdout.count("ok"), result.findings) == (0, 8, []), result.stderr


def test_a_crash_is_reported_once_and_releases_the_others_where_no_launcher_ends_them(run):
    result = run(
        FORKING
        + """
    def worker(rank, port):
        join(rank, port)
        try:
            dist.barrier()
            if rank == 1:
                torch.ones(2) + torch.ones(2, device="cuda")
            dist.barrier()
        finally:
            dist.destroy_process_group()

    for process in start(worker, 2, free_port()):
        process.join()
    sys.exit(process.exitcode)
    """
    )
    assert (result.status, result.report["outcome"]) == (1, "failed")
    assert [finding["ranks"] for finding in result.findings] == [[1]]
    assert "rank 1 has failed" in result.stderr


def test_a_rank_that_exits_before_it_joins_is_a_hang(run):
    result = run(
        """
        import os, torch, torch.distributed as dist

        rank = int(os.environ["RANK"])
        if rank == 0:
            dist.init_process_group("nccl")
            dist.barrier()
        """,
        "--timeout=200",
        ranks=2,
    )
    assert (result.status, result.report["outcome"]) == (124, "hung")
    (finding,) = result.findings
    assert (finding["kind"], finding["cause"]["line"]) == ("collective-on-some-ranks", 4)
    assert "exited before init_process_group" in result.stderr


def test_the_global_rank_fails_as_a_device_on_the_second_node(run):
    result = run(
        """
        import os, torch

        index = int(os.environ["RANK"])
        torch.cuda.set_device(index)
        """,
        "--nodes=2",
        "--gpus=1",
    )
    assert [(finding["kind"], finding["cause"]["line"]) for finding in result.findings] == [
        ("global-rank-as-device", 3)
    ]
