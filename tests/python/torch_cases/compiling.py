"""torch.compile in each of its modes."""

import torch

from . import case, requested


def compiled(mode):
    """Small whole numbers, so that the result does not depend on which kernels are picked."""

    def model(batch, weight):
        hidden = (batch @ weight).relu()
        torch._dynamo.graph_break()
        # Branches after a break make the CUDA graph trees restore checkpoints of their pool.
        return hidden + 1 if hidden[0, 0] > 0 else hidden - 1

    torch.compiler.reset()
    torch.manual_seed(0)
    weight = torch.ones(32, 32, device="cuda", requires_grad=True)
    fast, seen = torch.compile(model, mode=mode), []
    for sign in [1, 1, 1, 1, -1, -1, -1, 1, -1]:
        batch = sign * torch.randint(1, 4, (32, 32), device="cuda").float()
        torch.compiler.cudagraph_mark_step_begin()
        output = fast(batch, weight)
        assert torch.equal(output, model(batch, weight))
        output.sum().backward()
        # The backward pass has a cuBLAS workspace only if the tuner, which goes by timing, picked cuBLAS.
        torch._C._cuda_clearCublasWorkspaces()
        seen.append((output.sum().item(), weight.grad.sum().item(), requested()))
        weight.grad = None
    has_graphs = any(tuple(it["segment_pool_id"]) != (0, 0) for it in torch.cuda.memory_snapshot())
    assert has_graphs == (mode in ("reduce-overhead", "max-autotune"))
    return seen


# Those with no graphs come first, since the others' pool may outlive them.
@case
def by_default():
    return compiled("default")


@case
def with_max_autotune_and_no_graphs():
    return compiled("max-autotune-no-cudagraphs")


@case
def to_reduce_overhead():
    return compiled("reduce-overhead")


@case
def with_max_autotune():
    return compiled("max-autotune")
