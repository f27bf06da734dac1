"""The choices that depend on a GPU, made here for devices that are only said to exist."""

import contextlib
import sys
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist

import hvd_compress as hc
from examples.custom_codec import Ternary
from hvd_compress.codecs import formats_of
from hvd_compress.kernels.torch import TorchKernels
from hvd_compress.kernels.triton import TritonKernels, checks
from hvd_compress.torch import attach, average, back_ends
from hvd_compress.torch.work import staged
from hvd_compress.transport import torch_distributed
from hvd_compress.transport.group import Collective, Progress
from hvd_compress.transport.torch_peers import BatchedPeers
from tests.kernels.on_device import DEVICE

CUDA, META = torch.device("cuda", 0), torch.device("meta")


@pytest.fixture
def as_cuda(monkeypatch):
    """Kernels that are made for CUDA run wherever the tests do."""
    init = TorchKernels.__init__
    monkeypatch.setattr(TorchKernels, "__init__", lambda self, device: init(self, DEVICE))
    monkeypatch.delenv("HVD_COMPRESS_BACKEND", raising=False)


def chosen(compression, *devices):
    kernels = back_ends.choose(compression._runtime, set(devices))
    return kernels and kernels.name, " ".join(compression.stats().notes)


def test_cuda_gradients_take_triton_and_others_what_can_code_them(as_cuda):
    assert chosen(hc.FP16(), CUDA) == ("triton", "")
    assert chosen(hc.FP16(), torch.device("cpu")) == (None, "")
    name, notes = chosen(hc.FP16(), META)
    assert name == "torch" and "only CUDA and ROCm" in notes
    for name, notes in (chosen(hc.FP16(), CUDA, META), chosen(hc.Compressor(Ternary()), CUDA)):
        assert name is None and "host memory" in notes


@pytest.mark.parametrize(
    ("typed", "name"), [(" Triton\n", "triton"), ("TORCH", "torch"), ("host", None), ("", "triton")]
)
def test_the_setting_is_read_as_users_type_it(typed, name, as_cuda, monkeypatch):
    monkeypatch.setenv("HVD_COMPRESS_BACKEND", typed)
    assert chosen(hc.FP16(), CUDA)[0] == name


@pytest.mark.parametrize("triton", [None, types.SimpleNamespace(__version__="2.1.0")])
def test_without_a_fit_triton_torch_takes_over_unless_it_was_forced(triton, as_cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", triton)
    name, notes = chosen(hc.FP16(), CUDA)
    assert name == "torch" and "torch operations" in notes and "install" in notes
    monkeypatch.setenv("HVD_COMPRESS_BACKEND", "triton")
    with pytest.raises(RuntimeError, match=r"HVD_COMPRESS_BACKEND=triton cannot be used.*install"):
        chosen(hc.FP16(), CUDA)


@pytest.mark.parametrize(
    "kernel",
    [
        "encode",
        "recode",
        "decode",
        "accumulate",
        "checksum",
        "advance_decay",
        "find_woken",
        "zero_silent",
        "sample_squares",
        "narrow",
        "mean",
        "expand",
        "orthonormalize",
    ],
)
def test_a_kernel_that_is_wrong_on_this_machine_is_found_and_not_used(kernel, as_cuda, monkeypatch):
    launch = TritonKernels._launch

    def faulty(self, program, count, *arguments):
        if program.__name__ != kernel:
            launch(self, program, count, *arguments)

    monkeypatch.setattr(TritonKernels, "_launch", faulty)
    with pytest.warns(UserWarning, match=f"differ from the C library's in {kernel}"):
        assert chosen(hc.PowerSGD(), CUDA)[0] == "torch"


def test_auto_has_all_its_candidates_checked():
    auto, one = (checks.trials_of(formats_of(kind().codec)) for kind in (hc.Auto, hc.OneBit))
    assert len(auto) == len(one) + 3


def test_ranks_may_mix_triton_and_torch_unless_their_bits_would_differ():
    for compression, alike in ((hc.OneBit(), True), (hc.PowerSGD(), False)):
        triton = back_ends.triton_kernels(DEVICE, compression.codec)
        assert (triton.place == TorchKernels(DEVICE).place) == alike


def test_a_tensor_on_another_device_is_never_given_to_the_kernels():
    tensors = [torch.ones(3), torch.ones(3, device=META)]
    assert [tensor.device for tensor in staged(tensors, TorchKernels(META))] == [META, META]


def test_work_on_another_stream_waits_for_the_last_one(monkeypatch):
    waits = []
    first, second = (types.SimpleNamespace(name=n, wait_stream=waits.append) for n in "ab")
    kernels, streams = TorchKernels(META), iter([first, first, second, second, first])
    kernels.device = CUDA
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: next(streams))
    for _ in range(5):
        kernels.follow()
    assert waits == [first, second]


def test_a_cuda_graph_may_hold_the_optimizers_step_but_no_exchange(monkeypatch, tmp_path):
    def capturing(answer):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: answer)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: answer)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer, compression = torch.optim.Adam(model.parameters()), hc.OneBit()
        attach(compression, model, optimizer)
        model(torch.ones(4)).backward()
        capturing(True)
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "cpu", lambda _: pytest.fail("a graph cannot be read"))
            optimizer.step()
        capturing(False)
        assert compression.state_dict()["tensors"]["weight"]["step"] == 1
        optimizer.zero_grad()
        model(torch.ones(4)).backward()
        optimizer.step()
        loss = model(torch.ones(4))
        capturing(True)
        for exchange in (loss.backward, lambda: average(hc.OneBit(), {"x": torch.ones(4)})):
            with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
                exchange()
        assert not compression._runtime.open_work
        assert compression.state_dict()["tensors"]["weight"]["step"] == 2
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("config", "device_data", "host_data"),
    [
        ("meta:nccl", "meta", "meta"),
        ("cpu:gloo,meta:nccl", "meta", "cpu"),
        ("cpu:gloo,meta:gloo", "cpu", "cpu"),
        ("cpu:mpi,meta:mpi", "cpu", "cpu"),
    ],
)
def test_data_go_where_the_process_group_serves_them(config, device_data, host_data, monkeypatch):
    sent = []

    def record(name):
        return lambda received, data, **how: sent.append((name, data.device.type)) or object()

    answers = {"get_rank": 0, "get_world_size": 2, "get_backend_config": config}
    for name, answer in answers.items():
        monkeypatch.setattr(dist, name, lambda group, answer=answer: answer)
    for name in ("all_gather", "all_gather_single"):
        monkeypatch.setattr(dist, name, record(name))
    # A meta tensor has no values to copy to the host.
    monkeypatch.setattr(torch_distributed.Buffers, "outgoing", lambda self, data: self.received)
    group = torch_distributed.connect(None, META)
    for data in (torch.empty(8, dtype=torch.uint8, device=META), np.zeros(8, np.uint8)):
        group.start(Collective(group, "allgather", "name", data))
    calls = {"cpu": "all_gather", "meta": "all_gather_single"}
    assert sent == [(calls[kind], kind) for kind in (device_data, host_data)]
    assert bool(group.detour) == (device_data == "cpu")


def test_on_nccl_a_step_is_queued_on_a_stream_of_its_own_behind_the_callers(monkeypatch):
    def stream(name):
        return types.SimpleNamespace(
            name=name, wait_stream=lambda other: log.append((name, other.name))
        )

    @contextlib.contextmanager
    def enter(inner):
        current.append(inner)
        yield
        current.pop()

    log, current, group = [], [stream("caller")], type("Group", (), {})()
    monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority: stream("own"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: current[-1])
    monkeypatch.setattr(torch.cuda, "stream", enter)
    for name, answer in {
        "get_rank": 0,
        "get_world_size": 2,
        "get_process_group_ranks": [0, 1],
    }.items():
        monkeypatch.setattr(dist, name, lambda group, answer=answer: answer)
    peers, kernels = BatchedPeers(group, CUDA, queues=True), TorchKernels(META)
    kernels.device = CUDA
    for _ in range(2):
        with peers.aside():
            kernels.follow()
    assert peers.progress is Progress.QUEUE and log == [("own", "caller")] * 2
    kernels.follow()
    assert log[2:] == [("caller", "own")]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("backend", [None, "nccl", "cpu:gloo,cuda:nccl", "gloo"])
def test_one_real_rank_sends_from_the_host_and_from_its_gpu(backend, tmp_path):
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        group = torch_distributed.connect(None, CUDA)
        assert group.gather_json("name", "value") == ["value"]
        for kind in ("allgather", "alltoall"):
            data = torch.arange(8, dtype=torch.uint8, device=CUDA)
            assert group.run(Collective(group, kind, "name", data)).tolist() == [*range(8)]
    finally:
        dist.destroy_process_group()
