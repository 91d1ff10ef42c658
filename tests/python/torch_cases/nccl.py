"""Collectives."""

import os
import tempfile

import torch

from . import MIB, case, requested


@case
def nccl_with_one_rank():
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    distributed = torch.distributed
    with tempfile.TemporaryDirectory() as folder:
        distributed.init_process_group(
            "nccl", f"file://{folder}/store", rank=0, world_size=1, device_id=torch.device("cuda", 0)
        )
        torch.manual_seed(0)
        source, gathered = torch.randn(4 * MIB, device="cuda"), torch.empty(4 * MIB, device="cuda")
        distributed.all_gather_into_tensor(gathered, source, async_op=True).wait()
        distributed.all_reduce(gathered)
        assert torch.equal(gathered, source)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512, device="cuda"))
        for _ in range(3):
            model(source.view(-1, 512)).square().mean().backward()
            # The second step replaces the bucket. PyTorch keeps the old one until its watchdog thread,
            # which polls, has seen the reduction end.
            torch.cuda.synchronize()
            distributed.group.WORLD._wait_for_pending_works()
        result = model.module.weight.grad.sum().item(), requested("peak")
        distributed.destroy_process_group()
    return result
