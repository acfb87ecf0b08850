"""One app for every way of starting, and what it must report in each."""

JOINS = """
    import torch, torch.distributed as dist
    rt = dist_runtime.init()
    assert dist_runtime.init() is rt
    total = torch.tensor([rt.rank + 1], device=rt.device)
    dist.all_reduce(total)
    names = "rank local_rank node_rank world_size local_world_size num_nodes is_main attempt run_id output_dir"
    facts = {name: getattr(rt, name) for name in names.split()}
    env = {name: value for name, value in os.environ.items() if name.startswith(("SLURM", "MASTER", "GLOO", "NCCL", "CUDA"))}
    report(**facts, x=cfg.x, total=total.item(), threads=torch.get_num_threads(), env=env)
    return total.item()
"""


def assert_world(reports, nodes, per_node):
    size = nodes * per_node
    assert [row["rank"] for row in reports] == list(range(size))
    for rank, row in enumerate(reports):
        assert (row["node_rank"], row["local_rank"]) == divmod(rank, per_node)
        assert (row["world_size"], row["local_world_size"], row["num_nodes"]) == (size, per_node, nodes)
        assert (row["total"], row["is_main"]) == (size * (size + 1) // 2, rank == 0)
    assert len({(row["run_id"], row["output_dir"]) for row in reports}) == 1
    assert (
        len({(row["host"], row["node_rank"]) for row in reports})
        == len({row["host"] for row in reports})
        == nodes
    )
