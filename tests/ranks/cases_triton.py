"""The Triton kernels under Horovod's optimizer and the DDP hook."""

import types

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from benchmarks.device import Counts
from hvd_compress.torch import ddp_hook
from hvd_compress.transport import horovod_torch
from tests.kernels.on_device import DEVICE
from tests.support import make

from .routes_torch import start_distributed
from .world import RANK, SIZE, assert_equal_on_all_ranks, hvd

front_ends = pytest.mark.parametrize("front_end", ["horovod", "ddp"])


class Trainer:
    def __init__(self, front_end, compression, dtype=torch.float32, kind=torch.optim.SGD):
        torch.manual_seed(0)
        layers = torch.nn.Linear(20, 230), torch.nn.Tanh(), torch.nn.Linear(230, 3, bias=False)
        self.model = torch.nn.Sequential(*layers).to(DEVICE, dtype)
        self.optimizer = kind(self.model.parameters(), 0.1)
        self.x = torch.randn(8, 20, generator=torch.manual_seed(RANK)).to(DEVICE, dtype)
        if front_end == "ddp":
            start_distributed()
            self.model = DistributedDataParallel(self.model)
            self.model.register_comm_hook(*ddp_hook(compression, self.model, self.optimizer))
        else:
            named = self.model.named_parameters()
            self.optimizer = hvd.DistributedOptimizer(self.optimizer, named, compression)

    def step(self, change=False):
        self.optimizer.zero_grad()
        self.model(self.x).square().mean().backward()
        if change:
            next(self.model.parameters()).grad.data[0] *= 2
        self.optimizer.step()
        return torch.nn.utils.parameters_to_vector(self.model.parameters()).detach()


@pytest.mark.ranks(2, 3)
@front_ends
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("onebit", torch.float32), ("quantize-4", torch.bfloat16), ("topk", torch.float16)],
)
def test_training_gives_the_bits_of_the_c_library(name, dtype, front_end, monkeypatch):
    options = {"exchange": "sharded" if SIZE == 3 else "gather", "min_bytes": 1000, "ef": True}
    weights = []
    for back_end in ("triton", "host"):
        monkeypatch.setenv("HVD_COMPRESS_BACKEND", back_end)
        trainer = Trainer(front_end, make(name, momentum=0.5, weight_decay=0.01, **options), dtype)
        # In the last step one rank changes a gradient that Horovod's hooks have already sent.
        changes = False, False, front_end == "horovod" and RANK == 1
        weights.append(torch.stack([trainer.step(change) for change in changes]).float().cpu())
    assert weights[0].equal(weights[1]) and not weights[0][1].equal(weights[0][2])
    assert_equal_on_all_ranks([weights[0]])


@front_ends
def test_adams_correction_has_the_same_bits_on_each_back_end(front_end, monkeypatch):
    weights = []
    for back_end, rule in (("triton", None), ("torch", None), ("host", None), ("host", False)):
        monkeypatch.setenv("HVD_COMPRESS_BACKEND", back_end)
        trainer = Trainer(front_end, make("onebit", adam_correction=rule), kind=torch.optim.AdamW)
        weights.append([trainer.step() for _ in range(2)][-1])
    assert [weights[0].equal(other) for other in weights[1:]] == [True, True, False]


@front_ends
@pytest.mark.parametrize("back_end", ["triton", "torch", "host"])
def test_torchs_default_device_changes_nothing(back_end, front_end, monkeypatch):
    monkeypatch.setenv("HVD_COMPRESS_BACKEND", back_end)
    weights = []
    for default in ("cpu", "meta"):
        trainer = Trainer(front_end, make("onebit", exchange="sharded"))
        with torch.device(default):
            weights.append([trainer.step() for _ in range(2)][-1])
    assert weights[0].equal(weights[1])


def test_a_side_stream_follows_the_one_that_horovod_holds_up(monkeypatch):
    waits, fake = [], types.SimpleNamespace
    side, default = (fake(name=name, wait_stream=waits.append) for name in ("side", "default"))
    streams = iter([default, side])
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: next(streams))
    monkeypatch.setattr(torch.cuda, "default_stream", lambda device: default)
    buffers = fake(received=fake(device=torch.device("cuda")), result=waits.copy)
    assert [horovod_torch._received(buffers) for _ in range(2)] == [[], [default]]


@front_ends
def test_the_front_end_waits_only_to_see_what_the_loop_has_left_of_the_means(
    front_end, monkeypatch
):
    monkeypatch.setenv("HVD_COMPRESS_BACKEND", "triton")
    trainer, counts = Trainer(front_end, make("fp16")), Counts()
    for _ in range(2):
        trainer.step()
    with counts.taken():
        trainer.step()
    assert counts["waits"] == (2 if front_end == "ddp" else 1)


@pytest.mark.parametrize(
    ("nccl", "mpi", "settings", "why"),
    [
        (False, False, {}, "without NCCL"),
        (True, True, {}, ""),
        (True, True, {"HOROVOD_AUTOTUNE": "1"}, "HOROVOD_HIERARCHICAL_ALLGATHER=0"),
        (True, True, {"HOROVOD_HIERARCHICAL_ALLGATHER": " 1"}, "HOROVOD_HIERARCHICAL_ALLGATHER=0"),
        (True, True, {"HOROVOD_AUTOTUNE": "1", "HOROVOD_HIERARCHICAL_ALLGATHER": "0"}, ""),
        (True, False, {"HOROVOD_AUTOTUNE": "1"}, ""),
    ],
)
def test_horovod_gets_device_memory_only_where_it_can_take_it(
    nccl, mpi, settings, why, monkeypatch
):
    monkeypatch.setattr(hvd, "nccl_built", lambda: nccl)
    monkeypatch.setattr(hvd, "mpi_enabled", lambda: mpi)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    detour = horovod_torch.connect().detour
    assert why in detour and bool(why) == bool(detour)
