"""What `adam_correction` makes of Adam's second moment, value by value."""

import json

import numpy as np
import pytest
import torch

import hvd_compress as hc
from hvd_compress.kernels import Native
from hvd_compress.kernels.torch import TorchKernels
from hvd_compress.torch.loops import adam
from hvd_compress.torch.loops.adam import remove_noise
from tests.kernels.on_device import DEVICE, TRITON
from tests.support import FIXTURES, assert_same_bits, make, normal

from .job import Job, mean_of

NATIVE = Native(1)


def after_one_step(gradient, inflation=3.0, kernels=NATIVE):
    """The moment is 1 before the step, so that it is then 0.9 + 0.1 g^2."""
    weight = torch.zeros_like(gradient).requires_grad_()
    optimizer = torch.optim.AdamW([weight], betas=(0.9, 0.9))
    weight.grad = torch.zeros_like(gradient)
    optimizer.step()
    moment = optimizer.state[weight]["exp_avg_sq"].fill_(1)
    weight.grad = gradient
    optimizer.step()
    assert remove_noise(optimizer, [weight], inflation, kernels)
    return moment


def with_one_factor(gradient):
    return 0.9 + 0.1 * (gradient.double() / 3 ** (3 / 8)) ** 2


def uneven(*shape):
    return torch.from_numpy(normal(shape, 0) * np.exp(normal(shape, 1)))


@pytest.mark.parametrize("size", [1, 100, 512, 900, 4096 + 512 + 400])
@pytest.mark.parametrize("inflation", [1.2, 3.0, 70.0])
def test_each_block_follows_the_documented_rule(size, inflation):
    gradient, wanted = uneven(size), []
    for block in gradient.double().split(512):
        excess = (inflation - 1) * (len(block) / 512) ** 2
        left = (0.9 + 0.1 * (block**2 - excess / (1 + excess) * (block**2).mean())).clamp(min=0)
        wanted.append(left.clamp(min=min(0.3, excess / 2) * left.mean()))
    np.testing.assert_allclose(after_one_step(gradient, inflation), torch.cat(wanted), rtol=2e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_moments_of_other_dtypes_get_one_factor(dtype):
    gradient = uneven(1024).to(dtype)
    got, rounding = after_one_step(gradient).double(), torch.finfo(dtype).eps
    np.testing.assert_allclose(got, with_one_factor(gradient), rtol=max(4 * rounding, 1e-9))


@pytest.mark.parametrize(
    ("dtype", "state"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_the_moment_need_not_have_the_gradients_dtype(dtype, state):
    weight = torch.zeros(512, dtype=dtype, requires_grad=True)
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.Adam([weight], betas=(0.5, 0.5))
    moment = optimizer.state[weight]["exp_avg_sq"] = torch.ones(512, dtype=state)
    remove_noise(optimizer, [weight], 2.0, NATIVE)
    left = 1 / 2 if state == torch.float32 else 2 ** (-3 / 4)
    np.testing.assert_allclose(moment.float(), 0.5 + 0.5 * left, atol=0.004)


def test_a_cuda_graph_gets_one_factor(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    np.testing.assert_allclose(after_one_step(uneven(1024)), with_one_factor(uneven(1024)), 1e-5)


def test_the_table_is_sent_again_only_when_something_has_moved(monkeypatch):
    uploads, upload = [], TRITON.upload
    monkeypatch.setattr(TRITON, "upload", lambda values: uploads.append(1) or upload(values))
    weight = torch.zeros(700, device=DEVICE, requires_grad=True)
    optimizer = torch.optim.Adam([weight], betas=(0.9, 0.9))
    moment = optimizer.state[weight]["exp_avg_sq"] = torch.empty(700, device=DEVICE)
    first, second = uneven(700).to(DEVICE), uneven(700).flip(0).to(DEVICE)
    for gradient, inflation, sent in ((first, 3, 2), (first, 3, 0), (second, 3, 1), (first, 2, 2)):
        weight.grad = gradient
        moment.copy_(0.9 + 0.1 * gradient**2)
        uploads.clear()
        remove_noise(optimizer, [weight], inflation, TRITON)
        assert len(uploads) == sent
        np.testing.assert_allclose(moment.cpu(), after_one_step(gradient.cpu(), inflation), 1e-4)
    tensors = adam._kept[optimizer](((700, 1 - 0.9),), 2).table.tensors
    assert not any(array is not None for arrays in tensors.arrays.values() for array in arrays)


def test_blocks_follow_the_order_of_the_values_and_not_of_their_memory():
    gradient = uneven(16, 8, 3, 3)
    got = after_one_step(gradient.contiguous(memory_format=torch.channels_last))
    assert not got.is_contiguous()
    np.testing.assert_allclose(got, after_one_step(gradient), rtol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_moments_are_corrected_where_they_are_and_alike_by_each_back_end(device):
    got = after_one_step(uneven(1300), kernels=TorchKernels(torch.device(device)))
    assert_same_bits(got, after_one_step(uneven(1300)))


@pytest.mark.parametrize("value", [torch.inf, torch.nan, 3e19])
def test_a_block_that_overflows_is_left_as_adam_made_it(value):
    gradient = torch.ones(1024)
    gradient[5] = value
    got = after_one_step(gradient)
    np.testing.assert_allclose(got[6:512], 1, rtol=1e-6)
    np.testing.assert_allclose(got[512:], 1 - 0.1 * 2 / 3, rtol=1e-6)


@pytest.mark.parametrize("ranks", [2, 3])
def test_loud_and_quiet_columns_get_the_moments_of_exact_means(ranks):
    sizes = np.repeat(np.float32([2, 0.8, 0.02]), [16, 80, 32])
    job = Job(lambda: make("onebit"), ranks, {"w": (16, 128)})
    exact, coded = (torch.zeros(16, 128, requires_grad=True) for _ in range(2))
    optimizer, exchange = torch.optim.Adam([exact, coded]), job.cluster.exchanges[0]
    for step in range(300):
        gradients = [{"w": own["w"] * sizes} for own in job.draw(step)]
        exact.grad = torch.from_numpy(mean_of(gradients, "w"))
        coded.grad = torch.from_numpy(job.step(gradients)["w"])
        optimizer.step()
        remove_noise(optimizer, [coded], exchange.noise()[1], NATIVE)
    wanted, got = (optimizer.state[weight]["exp_avg_sq"] for weight in (exact, coded))
    assert got[:, :16].mean() / wanted[:, :16].mean() == pytest.approx(1, abs=0.1)
    assert got[:, 16:96].mean() / wanted[:, 16:96].mean() == pytest.approx(1, abs=0.12)
    assert 0.3 <= got[:, 96:].mean() / got.mean() < 0.36


def test_a_stored_config_that_had_it_on_in_any_way_still_has():
    stored = json.loads((FIXTURES / "sketch-1" / "configs-1.json").read_text()).values()
    for config in (*stored, *({**each, "adam_correction": "blockwise"} for each in stored)):
        assert hc.from_config(config).get_config()["adam_correction"] is True


@pytest.mark.parametrize(
    ("typed", "meant"),
    [(None, True), (" Blockwise ", True), ("on", True), (1, True), ("no", False)],
)
def test_the_switch_however_it_is_typed(typed, meant):
    config = hc.from_config({"compressor": "onebit", "adam_correction": typed}).get_config()
    assert json.dumps(config["adam_correction"]) == json.dumps(meant)
    assert hc.from_config(config).get_config() == config


def test_an_unknown_value_is_explained():
    with pytest.raises(ValueError, match="adam_correction must be one of True, False"):
        hc.OneBit(adam_correction="blocks")
