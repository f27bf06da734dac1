"""`average`, through `torch.distributed` and through Horovod."""

import contextlib
import functools

import numpy as np
import pytest
import torch
import torch.distributed as dist

import hvd_compress as hc
from examples.custom_codec import Ternary
from hvd_compress.torch import average as public_average
from tests.exchange.job import Job, assert_same_means, mean_of
from tests.exchange.test_step import Halves
from tests.support import CONFIGS, assert_same_bits, make, relative_error

from .cases_common import SHAPES, draw, pending
from .routes_torch import start_distributed
from .world import RANK, SIZE, assert_equal_on_all_ranks, hvd

SORTED = dict(sorted(SHAPES.items()))


@pytest.fixture(params=["distributed", "horovod"])
def average(request, monkeypatch):
    start_distributed()
    if request.param == "horovod":
        monkeypatch.setattr(dist, "is_initialized", lambda: False)
    return public_average


def own(step, gain=1):
    """In another order on each rank."""
    tensors = [(name, gain * torch.tensor(x)) for name, x in draw(step)[RANK].items()]
    return dict(tensors[RANK:] + tensors[:RANK])


def means(average, compression, step, gain=1):
    tensors = own(step, gain)
    assert average(compression, tensors) is None
    return {name: tensor.numpy() for name, tensor in tensors.items()}


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", [*CONFIGS, "ternary"])
def test_every_codec_gives_the_bits_and_bytes_of_the_bare_core(average, name):
    maker = functools.partial(make, name, bucket_bytes=9000, momentum=0.5)
    if name == "ternary":
        maker = functools.partial(hc.Compressor, Ternary(), min_bytes=0)
    compression, bare = maker(), Job(maker, SIZE, SORTED)
    for step in range(3):
        assert_same_means(means(average, compression, step), bare.step(draw(step)))
    ours, theirs = compression.stats(), bare.compressors[RANK].stats()
    assert (ours.steps, ours.wire_bytes) == (3, theirs.wire_bytes)


@pytest.mark.ranks(2, 3)
def test_feedback_goes_by_name_whatever_else_a_call_has_and_however_large(average):
    compression, sent, given = make("onebit"), 0, 0
    for step, others in enumerate([[], ["vector"], ["scalar", "vector"], [], ["scalar"]] * 3):
        gain = 1e3 if step == 7 else 1
        tensors = {name: own(step, gain)[name] for name in ("matrix", *others)}
        average(compression, tensors)
        sent, given = sent + tensors["matrix"].double().numpy(), given + gain * mean_of(draw(step))
    assert relative_error(sent + pending(compression), given) < 1e-5 < relative_error(sent, given)


@pytest.mark.ranks(2, 3)
def test_handles_may_be_in_flight_together_and_around_the_users_collectives(average):
    compression, twin = (make("onebit", bucket_bytes=4000) for _ in range(2))
    for step in range(3):
        tensors, wanted = own(step), own(step)
        handles = [average(compression, {n: tensors[n]}, async_op=True) for n in SHAPES]
        assert compression.state_dict()["tensors"]["matrix"]["step"] == step
        dist.all_reduce(total := torch.ones(()), dist.ReduceOp.SUM)
        assert total == hvd.allreduce(torch.ones(()), op=hvd.Sum) == SIZE
        for handle in handles[::-1] * 2:
            handle.wait()
        for name in SHAPES:
            average(twin, {name: wanted[name]})
        assert_same_means(tensors, wanted)


def test_a_name_that_is_still_in_flight_is_waited_for(average):
    compression, twin, first, second = make("onebit"), make("onebit"), own(0), own(1)
    handles = [average(compression, tensors, async_op=True) for tensors in (first, second)]
    assert_same_means(first, means(average, twin, 0))
    for handle in handles:
        handle.wait()
    assert_same_means(second, means(average, twin, 1))


FAULTS = {
    "a name more": ({"w": torch.ones(8), "v": torch.ones(8)}, r"'v': absent on rank 0"),
    "another name": ({"v": torch.ones(8)}, r"'w': .* on rank 0, but absent on rank 1"),
    "no name": ({}, r"'w': .* on rank 0, but absent on rank 1"),
    "another shape": ({"w": torch.ones(2, 4)}, r"\(8,\).*\(2, 4\)"),
    "another dtype": ({"w": torch.ones(8).half()}, "float32.*float16"),
    "no tensor": ({"w": None}, "NoneType"),
}


@pytest.mark.parametrize("calls_before", [0, 2])
@pytest.mark.parametrize("fault", FAULTS)
def test_ranks_that_differ_all_raise_and_lose_nothing(average, fault, calls_before):
    def call(compression):
        average(compression, tensors := {"w": torch.arange(8.0) ** (RANK + 1)})
        return tensors["w"]

    (odd, named), compression, twin = FAULTS[fault], make("onebit"), make("onebit")
    for each in (compression, twin) * calls_before:
        call(each)
    with pytest.raises(ValueError, match=f"ranks disagree on the tensor .*{named}"):
        average(compression, odd if RANK else {"w": torch.ones(8)})
    assert_same_bits(call(compression), call(twin))


def test_wrong_arguments_name_the_fix(average):
    average(compression := make("onebit"), {"w": torch.ones(8)})
    for error, text, *arguments in [
        (TypeError, r"write OneBit\(\)", hc.OneBit, {}),
        (TypeError, "map names to tensors, not be a list", compression, [torch.ones(8)]),
        (TypeError, "not 0 to a", compression, {0: torch.ones(8)}),
        (TypeError, "count is int64", compression, {"count": torch.tensor(3)}),
        (ValueError, r"had shape \(8,\).*a new name", compression, {"w": torch.ones(9)}),
        (ValueError, "use ef=True", make("onebit", ef="corrected"), {}),
        (ValueError, "leave weight_decay out", make("onebit", weight_decay=0.1), {}),
    ]:
        with pytest.raises(error, match=text):
            average(*arguments)
    average(compression, {})


def test_any_dtype_and_layout_is_kept_and_gets_the_plain_values(average):
    x = torch.tensor(np.round(8 * draw(0)[RANK]["matrix"]))
    kinds = [x.double(), x.bfloat16(), x.t().contiguous().t(), x.to_sparse(1), x.clone()]
    kinds.append(torch.nn.Parameter(x.clone()))
    for tensor in (*kinds, x):
        average(make("onebit"), {"w": tensor})
    for tensor in kinds:
        error = relative_error(tensor.detach().to_dense().double(), x)
        assert error <= (8e-3 if tensor.dtype == torch.bfloat16 else 0)
    assert kinds[3].sparse_dim() == 1 and not kinds[2].is_contiguous()


def test_an_infinity_on_one_rank_reaches_all_and_leaves_nothing(average):
    compression, tensors = make("onebit"), own(0)
    tensors["matrix"][5, 5] = np.inf if RANK else 0
    average(compression, tensors)
    assert not tensors["matrix"].isfinite().all() and compression.stats().skipped_steps == 1
    assert_same_means(means(average, compression, 1), means(average, make("onebit"), 1))


def test_a_codec_that_fails_on_one_rank_raises_on_all(average):
    compression = hc.Compressor(Halves([0, 1, 0]), min_bytes=0)
    with pytest.raises(MemoryError if RANK else RuntimeError, match=r"no room|rank 1 failed"):
        average(compression, own(0))
    compression.codec.fault.clear()
    assert relative_error(means(average, compression, 1)["matrix"], mean_of(draw(1))) < 1e-3


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("early", [False, True], ids=["load after a call", "load before"])
def test_it_resumes_bit_equal(average, early, tmp_path):
    first, second = make("powersgd"), make("powersgd")
    for step in range(3):
        means(average, first, step)
    hc.save(first, tmp_path / "state")
    if not early:
        means(average, second, 9)
    hc.load(second, tmp_path / "state")
    assert_same_means(means(average, second, 3), means(average, first, 3))


@pytest.mark.parametrize("early", [False, True], ids=["load after a call", "load before"])
def test_a_loaded_state_goes_by_the_very_names_and_others_start_from_zero(average, early, tmp_path):
    def call(compression, name, step):
        average(compression, tensors := {name: own(step)["matrix"]})
        return tensors[name]

    first, second = make("onebit"), make("onebit")
    for step, name in enumerate(["w", "module.w", "module.v"]):
        call(first, name, step)
    hc.save(first, tmp_path / "state")
    if not early:
        call(second, "a metric", 9)
    hc.load(second, tmp_path / "state")
    for step, name in enumerate(["new", "v", "module.w", "w", "module.v"], 3):
        assert_same_bits(call(second, name, step), call(first, name, step))


@pytest.mark.parametrize("back_end", ["host", "torch"])
def test_calls_may_be_in_and_out_of_inference_mode(average, back_end, monkeypatch):
    monkeypatch.setenv("HVD_COMPRESS_BACKEND", back_end)
    compression, twin = make("onebit"), make("onebit")
    for step in range(3):
        with torch.inference_mode(step != 1):
            got = means(average, compression, step)
        assert_same_means(got, means(average, twin, step))


def test_a_tensor_that_cannot_take_its_mean_leaves_the_ranks_in_step(average):
    compression, ones = make("none"), torch.ones(8)
    with pytest.raises(RuntimeError, match="memory") if RANK else contextlib.nullcontext():
        average(compression, {"w": ones[:1].expand(8) if RANK else ones})
    average(compression, {"w": (own := RANK * ones)})
    assert (own == 0.5).all()


def test_a_handle_whose_state_was_replaced_raises(average):
    compression = make("quantize-8")
    state, handle = compression.state_dict(), average(compression, own(0), async_op=True)
    compression.load_state_dict(state)
    with pytest.raises(RuntimeError, match="replaced while this mean was in flight"):
        handle.wait()
    assert_equal_on_all_ranks([means(average, compression, 1)["matrix"]])


@pytest.mark.ranks(3)
def test_a_process_group_averages_alone_and_other_ranks_return_at_once():
    start_distributed()
    group, compression, tensors = dist.new_group([0, 2]), make("none"), own(0)
    public_average(compression, tensors, group, async_op=True).wait()
    wanted = draw(0)[1]["matrix"] if RANK == 1 else mean_of(draw(0)[::2])
    assert relative_error(tensors["matrix"], wanted) < 1e-6
    with pytest.raises(ValueError, match="make one compressor for each"):
        public_average(compression, tensors)


@pytest.mark.ranks(4)
def test_a_process_set_averages_alone(pair):
    public_average(make("none"), tensors := own(0), pair)
    assert relative_error(tensors["matrix"], mean_of(draw(0)[RANK % 2 :: 2])) < 1e-6


@pytest.mark.ranks(1)
def test_one_rank_keeps_its_tensors(average):
    assert_same_means(means(average, make("onebit"), 0), draw(0)[0])
