"""What is particular to DistributedDataParallel."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import hvd_compress as hc
from hvd_compress.torch import ddp_hook
from tests.support import MAIN, make, relative_error

from .cases_torch import assert_close, assert_ranks_agree, distribute, loss, network, train
from .routes_torch import start_distributed
from .world import RANK


def hooked(model, compression, **options):
    start_distributed()
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.005, **options)
    if compression:
        wrapped.register_comm_hook(*ddp_hook(compression, wrapped))
    return wrapped, torch.optim.SGD(model.parameters(), 0.1)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("view", [False, True])
@pytest.mark.parametrize("name", MAIN)
def test_the_hook_trains_as_horovod_does_across_the_bucket_rebuild(name, view):
    model = train(*hooked(network(), make(name), gradient_as_bucket_view=view), range(4))
    twin = network()
    assert_close(model, train(twin, distribute(twin, make(name)), range(4)))


def test_a_checkpoint_moves_from_horovod_to_ddp(tmp_path):
    model, first, second = network(), make("onebit"), make("onebit")
    optimizer = distribute(model, first)
    train(model, optimizer, range(3))
    hc.save(first, tmp_path / "state")
    twin = network()
    twin.load_state_dict(model.state_dict())
    resumed = hooked(twin, second)
    hc.load(second, tmp_path / "state")
    assert_close(train(*resumed, range(3, 6)), train(model, optimizer, range(3, 6)))


@pytest.mark.parametrize("view", [False, True])
def test_channels_last_gradients_are_coded_in_their_logical_order(view):
    def run(layout):
        torch.manual_seed(0)
        model = nn.Conv2d(8, 16, 3).to(memory_format=layout)
        x = torch.randn(4, 8, 3, 3, generator=torch.Generator().manual_seed(RANK))
        wrapped = hooked(model, make("powersgd"), gradient_as_bucket_view=view)
        return train(*wrapped, range(3), lambda model, step: model(x).square().mean())

    assert_close(run(torch.channels_last), run(torch.contiguous_format), 1e-5)


def test_no_sync_accumulates_locally():
    compression = make("onebit")
    model, optimizer = hooked(network(), compression)
    with model.no_sync():
        loss(model, 0).backward()
    loss(model, 1).backward()
    optimizer.step()
    assert compression.stats().steps == 1
    assert_ranks_agree(model)


def test_static_graph():
    assert_close(
        train(*hooked(network(), make("onebit"), static_graph=True), range(4)),
        train(*hooked(network(), make("onebit")), range(4)),
    )


def test_uneven_inputs_under_join():
    model, optimizer = hooked(network(), make("onebit", exchange="sharded"))
    with model.join():
        train(model, optimizer, range(2 + 2 * RANK))
    assert_ranks_agree(model)


def test_sparse_gradients_bypass_the_codec():
    def run(compression):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(6, 4, sparse=True), nn.Linear(4, 1))
        rows = torch.tensor([1, 1, 2 + RANK])
        return train(*hooked(model, compression), range(3), lambda model, _: model(rows).sum())

    compression = make("none")
    assert_close(run(compression), run(None), 1e-6)
    assert "bypassed" in compression.stats().tensors["0.weight"].method


def test_collectives_inside_the_backward_pass():
    model = network()
    model[2].weight.register_hook(lambda gradient: dist.all_reduce(torch.ones(3)))
    compression = make("onebit", exchange="sharded", bucket_bytes=2048)
    assert_ranks_agree(train(*hooked(model, compression), range(4)))


def test_power_sgd_follows_pytorchs_own_hook_from_the_same_factor():
    torch.manual_seed(0)
    layer, compression = nn.Linear(90, 60, bias=False), hc.PowerSGD(4, min_bytes=0, warmup_steps=2)
    ours, _ = hooked(copy.deepcopy(layer), compression)
    theirs, _ = hooked(layer, None)
    state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2)
    theirs.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    generator = torch.Generator().manual_seed(RANK)
    for step in range(8):
        x, y = (torch.randn(32, size, generator=generator) for size in (90, 60))
        for model in (ours, theirs):
            model.zero_grad()
            (model(x) * y).sum().backward()
        if step == 2:  # Each has drawn a random factor of its own, so take over their state.
            own = compression.state_dict()
            own["tensors"]["weight"]["arrays"].update(
                factor=state.q_memory_dict[0].view(90, 4).T.flatten().numpy(),
                residual=state.error_dict[0].numpy(),
            )
            compression.load_state_dict(own)
        else:
            assert relative_error(ours.module.weight.grad, theirs.module.weight.grad) < 1e-4


def test_wrong_arguments():
    with pytest.raises(TypeError, match="must be a DistributedDataParallel"):
        ddp_hook(hc.OneBit(), network())
    with pytest.raises(ValueError, match="pass it optimizer="):
        hooked(network(), hc.OneBit(ef="corrected"))
