"""`attach` on FSDP2 and DDP, on 2 hosts of 2. Plain FSDP gives the right values."""

import io
import math
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import hvd_compress as hc
from hvd_compress.checkpoint import load_from
from hvd_compress.checkpoint.archive import from_state_dicts
from hvd_compress.cli.hosts import link_bytes
from hvd_compress.config.options import Options
from hvd_compress.state import Arenas
from hvd_compress.torch import attach, average, back_ends, ddp_hook
from hvd_compress.transport.group import Collective
from hvd_compress.transport.torch_distributed import connect
from hvd_compress.transport.torch_mesh import MeshGroup
from tests.model import pending as pending_share
from tests.support import FIXTURES, MAIN, ROOT, make, normal, relative_error

from .fsdp_world import (
    RANK,
    Network,
    assert_close,
    assert_equal_on_all_ranks,
    assert_identical,
    everyones,
    gradients,
    job,
    loss,
    mesh,
    shard,
    train,
    weights,
    whole,
)


def since_torch(release):
    return pytest.mark.skipif(torch.__version__ < release, reason=f"new in torch {release}")


def by_columns(parameter):
    return Shard(1) if parameter.shape[-1] == 48 else None


def replicated(compression):
    model = DistributedDataParallel(Network(), find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    attach(compression, model, optimizer)
    return model, optimizer


def pending(compression, name, kind="residual", ranks=range(4)):
    """The mean over the replicas of a weight's residual or momentum, with its shards joined."""
    state, shards = compression.state_dict(), {}
    held = everyones((state.get("shard", (0, 1)), state["tensors"][name]))
    for (number, _), tensor in (held[rank] for rank in ranks):
        if kind == "residual":
            values = pending_share({"tensors": {name: tensor}}, name)
        else:
            values = tensor["arrays"].get(kind, np.zeros(0)).astype(float) / tensor["ranks"]
        shards[number] = shards.get(number, 0) + values.reshape(tensor["shape"])
    parts = [shards[number] for number in sorted(shards)]
    return np.concatenate(parts, int(name == "first.weight" and parts[0].shape[1] < 48))


@pytest.fixture
def path(tmp_path):
    return everyones(tmp_path)[0] / "state"


@pytest.fixture(scope="module")
def dense():
    """The weights after three steps."""
    return train(*job(), range(3))


@pytest.mark.parametrize(
    "how",
    [{}, {"reshard_after_forward": False}, {"shard_placement_fn": by_columns}, {"on": 4}],
    ids=["plain", "kept", "columns", "one-shard"],
)
def test_a_lossless_codec_gives_what_fsdp_gives(how, dense):
    compression = make("none")
    how = {**how, "on": mesh(how.get("on", 2))}
    assert_close(train(*job(compression, **how), range(3)), dense)
    assert compression.stats().steps == 3


def test_at_least_24_times_fewer_bytes_leave_a_host():
    def count():
        dist.barrier()
        sent = link_bytes()
        dist.barrier()
        return sent

    def bytes_of_three_steps(compression):
        model, optimizer = job(compression, Network(width=2049, hidden=1025))
        for step in range(4):
            optimizer.zero_grad()
            loss(model, step).backward()
            optimizer.step()
            if step == 0:
                before = count()
        return count() - before

    compression = hc.OneBit(ef=True)
    dense, ours = bytes_of_three_steps(None), bytes_of_three_steps(compression)
    assert dense == pytest.approx(3 * 4 * 2049 * (48 + 1025), rel=0.05)
    assert 24 < dense / ours < 30
    assert compression.stats().ratio == pytest.approx(dense / ours, rel=0.1)


@pytest.mark.parametrize(
    ("replicas", "hierarchical", "note"),
    [
        *((2, wanted, "Each of the 2 hosts is one replica") for wanted in ("auto", True, False, 2)),
        (4, "auto", "two levels, on 2 hosts of 2 ranks"),
        (4, False, "flat, on 2 hosts of 2 ranks: hierarchical=False"),
        ("across", True, "A replica spans hosts"),
    ],
)
def test_hierarchical_is_met_on_the_whole_mesh(replicas, hierarchical, note, dense):
    if replicas == "across":
        on = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("replicate", "shard"))
    else:
        on = mesh(replicas)
    compression = make("none", hierarchical=hierarchical)
    assert_close(train(*job(compression, on=on), range(3)), dense)
    assert note in str(compression.stats())


def test_the_code_of_the_docs_runs(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    torch.manual_seed(0)
    model = torch.nn.Linear(200, 100)
    before = weights(model)
    batch = [torch.from_numpy(normal((8, width), RANK)) for width in (200, 100)]
    names = {"torch": torch, "model": model, "batches": [batch] * 3, "device": "cpu"}
    names.update(loss_of=torch.nn.functional.mse_loss, hosts=2, ranks_per_host=2)
    page = (ROOT / "docs" / "fsdp.md").read_text()
    for kind, code in re.findall(r"^```(python|diff)\n(.*?)^```", page, re.M | re.S):
        exec(re.sub(r"^[ +]", "", code, flags=re.M) if kind == "diff" else code, names)
    assert names["compression"].stats().steps == 4
    assert_equal_on_all_ranks(weights(model))
    assert not np.array_equal(weights(model)[0], before[0])


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in MAIN), ("onebit", {"exchange": "sharded"})]
)
def test_what_was_applied_and_what_is_pending_add_up_to_the_gradients(name, options):
    compression = make(name, ef=True, **options)
    model, plain = shard(Network()), job()[0]
    attach(compression, model)
    sent = 0
    for step in range(3):
        model.zero_grad()
        loss(model, step).backward()
        loss(plain, step).backward()
        sent = sent + gradients(model)["second.weight"]
    assert_equal_on_all_ranks(list(gradients(model).values()))
    wanted = gradients(plain)["second.weight"]
    assert relative_error(sent + pending(compression, "second.weight"), wanted) < 1e-5
    assert relative_error(sent, wanted) > 1e-5


def test_masked_weights_stay_still_under_adam():
    model, kept = shard(Network()), torch.from_numpy(normal((131, 65)) > 0)
    optimizer = torch.optim.Adam(model.parameters())
    attach(make("onebit"), model, optimizer)
    before = whole(model.second.weight)

    def masked(layer, inputs, output):
        weight = torch.where(kept, layer.weight, layer.weight.detach())
        return torch.nn.functional.linear(*inputs, weight, layer.bias)

    model.second.register_forward_hook(masked, prepend=True)
    train(model, optimizer, range(5))
    assert np.array_equal(whole(model.second.weight) != before, kept)


def test_adams_second_moment_is_corrected():
    moments, rules = [], (True, False)
    for compression in (make("none"), *(make("onebit", adam_correction=rule) for rule in rules)):
        model = shard(Network())
        optimizer = torch.optim.AdamW(model.parameters(), 0)
        attach(compression, model, optimizer)
        train(model, optimizer, range(12))
        moments.append(optimizer.state[model.second.weight]["exp_avg_sq"].full_tensor())
    dense, corrected, plain = (float(moment.mean()) for moment in moments)
    assert corrected / dense == pytest.approx(1.14, abs=0.28) and plain / corrected > 1.3


def test_the_loss_follows_dense():
    def final_loss(compression):
        model, optimizer = job(compression)
        train(model, optimizer, range(40))
        with torch.no_grad():
            return np.mean([loss(model, step, rank=9).item() for step in range(8)])

    start = np.mean([loss(Network(), step, rank=9).item() for step in range(8)])
    wanted = final_loss(None)
    assert abs(final_loss(make("onebit")) - wanted) < 0.1 * (start - wanted)


def test_exclude_and_min_bytes_go_by_the_whole_weight_and_its_own_name():
    # The second layer's weight has 34,060 bytes, so each of its shards is below the limit.
    compression = make("onebit", exclude="first.w*", min_bytes=30000)
    network = Network()
    network.first = checkpoint_wrapper(network.first)
    model, plain = job(compression, network)[0], job()[0]
    for each in (model, plain):
        loss(each, 0).backward()
    errors = dict(
        zip(gradients(plain), map(relative_error, *(gradients(m).values() for m in (model, plain))))
    )
    assert [name for name, error in errors.items() if error > 1e-5] == ["second.weight"]
    assert "excluded" in compression.stats().tensors["first.weight"].method


@pytest.mark.parametrize("reduce_dtype", [None, torch.float32])
def test_mixed_precision(reduce_dtype, monkeypatch):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
    compression = make("quantize-8")
    model, plain = (job(each, mp_policy=policy)[0] for each in (compression, None))
    widths, all_reduce = set(), dist.all_reduce

    def note_width(tensor, *arguments, **options):
        widths.add(tensor.itemsize)
        return all_reduce(tensor, *arguments, **options)

    monkeypatch.setattr(dist, "all_reduce", note_width)
    for each in (model, plain):
        loss(each, 0).backward()
    assert model.second.weight.grad.dtype == torch.float32
    assert max(map(relative_error, gradients(model).values(), gradients(plain).values())) < 0.02
    (width,) = widths  # Of what plain FSDP has sent.
    size = model.second.weight.to_local().numel() * width
    assert compression.stats().tensors["second.weight"].dense_bytes == size


def test_bfloat16_weights():
    model, plain = (job(each, Network().bfloat16())[0] for each in (make("quantize-8"), None))
    for each in (model, plain):
        loss(lambda x, each=each: each(x.bfloat16()), 0).backward()
    assert model.second.weight.grad.dtype == torch.bfloat16
    assert max(map(relative_error, gradients(model).values(), gradients(plain).values())) < 0.02


@pytest.mark.parametrize("switch", ["set_requires_all_reduce", "set_requires_gradient_sync", None])
def test_accumulation(switch):
    def backward(model, step):
        for part in range(3):
            if switch:
                getattr(model, switch)(part == 2)
                model.set_is_last_backward(part == 2)
            loss(model, 3 * step + part).backward()

    compression = make("none")
    assert_close(train(*job(compression), range(2), backward), train(*job(), range(2), backward))
    assert compression.stats().steps == (2 if switch else 6)


def test_a_pass_that_is_not_the_last_is_coded_only_after_fsdps_streams(monkeypatch):
    """On the CPU, FSDP makes all its calls to streams, and those do nothing."""
    unfinished, reduce, choose = set(), _fsdp_param_group.foreach_reduce, back_ends.choose

    def note_event(*arguments, **options):
        results = list(reduce(*arguments, **options))
        results[3] = event = object()  # It marks the end of the work on the sharded gradients.
        unfinished.add(event)
        events.append(event)
        return results

    def start_coding(*arguments):
        left_when_coding.append(len(unfinished))
        return choose(*arguments)

    def wait_event(stream, event):
        if event in unfinished:  # One stream runs them all, so earlier ones are over too.
            unfinished.difference_update(events[: events.index(event) + 1])

    events, left_when_coding = [], []
    monkeypatch.setattr(_fsdp_param_group, "foreach_reduce", note_event)
    monkeypatch.setattr(torch.cpu.Stream, "wait_event", wait_event)
    monkeypatch.setattr(back_ends, "choose", start_coding)
    model = job(make("none"))[0]
    model.set_is_last_backward(False)
    loss(model, 0).backward()
    assert (len(events), set(left_when_coding)) == (3, {0})


@since_torch("2.15")
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("held_back", [False, True])
def test_manual_finalization_exchanges_all_gradients_once(async_op, held_back):
    def backward(model, step):
        model.set_manual_backward_finalization(True)
        model.set_requires_gradient_sync(not held_back)
        for part in range(2):
            loss(model, 2 * step + part).backward()
        model.set_requires_gradient_sync(True)
        if handle := model.finalize_backward(async_op=async_op):
            model.set_requires_gradient_sync(False)  # For the next step.
            handle.wait()
            handle.wait()

    compression = make("none")
    assert_close(train(*job(compression), range(3), backward), train(*job(), range(3), backward))
    assert compression.stats().steps == 3


@since_torch("2.15")
def test_gradients_may_be_wider_than_their_weights_also_where_a_replica_has_none():
    def wide():
        network = Network().bfloat16()
        for parameter in network.parameters():
            parameter.grad_dtype = torch.float32
        return network

    compression, twin = make("none"), wide()
    model = job(compression, wide())[0]
    loss(lambda x: model(x.bfloat16(), spare=RANK >= 2), 0).backward()
    for rank in range(4):
        (loss(lambda x, rank=rank: twin(x.bfloat16(), spare=rank >= 2), 0, rank) / 4).backward()
    assert {p.grad.dtype for p in model.parameters()} == {torch.float32}
    assert_close(gradients(model).values(), gradients(twin).values())
    size = model.second.weight.to_local().numel() * 4
    assert compression.stats().tensors["second.weight"].dense_bytes == size


@since_torch("2.16")
def test_an_allreduce_of_the_users_is_refused_since_it_would_not_run():
    model = job()[0]
    model.second.set_custom_all_reduce(lambda tensor, group, op: None)
    with pytest.raises(ValueError, match="set_custom_all_reduce"):
        attach(make("none"), model)
    model.second.set_custom_all_reduce(None)
    attach(make("none"), model)


def test_momentum_and_decay_equal_the_optimizers_and_are_never_counted_twice():
    plain = shard(Network())
    nesterov = torch.optim.SGD(plain.parameters(), 0.05, 0.9, weight_decay=0.1, nesterov=True)
    model, optimizer = job(make("none", momentum=0.9, weight_decay=0.1))
    assert_close(train(model, optimizer, range(3)), train(plain, nesterov, range(3)))
    optimizer.zero_grad()
    loss(model, 0).backward()
    with pytest.raises(ValueError, match="set_requires_all_reduce"):
        loss(model, 1).backward()
    assert_close(train(model, optimizer, [3]), train(plain, nesterov, [3]))


def test_clipping_and_a_divide_factor():
    def run(compression):
        model, optimizer = job(compression)
        for module in (model.first, model.second, model):
            module.set_gradient_divide_factor(3)
            module.set_force_sum_reduction_for_comms(True)

        def backward(model, step):
            loss(model, step).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).full_tensor())

        norms = []
        return [*train(model, optimizer, range(2), backward), *norms]

    assert_close(run(make("none")), run(None))


def test_an_overflow_in_one_shard_skips_the_step_everywhere_and_leaves_nothing():
    def run(steps):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        compression = make("onebit", ef=False, momentum=0.9, loss_scale=scaler)
        model, optimizer = job(compression)

        def spoil(gradient):  # The first row is in the first shard, and rank 3 holds the second.
            if (step, RANK) == (9, 3):
                return gradient.index_fill(0, torch.tensor([0]), math.inf)

        def hook_the_gathered_weight(module, *_):
            module.weight.register_hook(spoil)

        model.second.register_forward_hook(hook_the_gathered_weight, prepend=True)
        for step in steps:
            optimizer.zero_grad()
            scaler.scale(loss(model, step)).backward()
            scaler.step(optimizer)
            scaler.update()
        return weights(model), scaler.get_scale(), compression.stats().skipped_steps

    got, scale, skipped = run([0, 9, 1, 2])
    assert (scale, skipped) == (512, 1)
    assert_close(got, run([0, 1, 2])[0])


def test_a_dropped_batch_leaves_no_momentum():
    model, optimizer = job(make("none", momentum=0.9))
    train(model, optimizer, [0])
    loss(model, 9).backward()
    wanted = train(*job(make("none", momentum=0.9)), range(3))
    assert_identical(train(model, optimizer, [1, 2]), wanted)


def test_replicas_may_use_different_weights():
    model, twin = job(make("none"))[0], Network()
    loss(model, 0, spare=RANK >= 2).backward()
    for rank in range(4):
        (loss(twin, 0, rank, spare=rank >= 2) / 4).backward()
    assert_close(gradients(model).values(), gradients(twin).values())


def test_weights_may_be_frozen_thawed_and_tied():
    def run(compression):
        network = Network()
        network.spare.weight = network.head.weight
        network.first.requires_grad_(False)
        model, optimizer = job(compression, network)
        train(model, optimizer, [0])
        model.first.requires_grad_(True)
        model.second.bias.requires_grad_(False)
        return train(model, optimizer, [1, 2])

    assert_close(run(make("none")), run(None))


def test_layers_may_be_sharded_together_recomputed_or_ignored():
    def run(compression):
        model = Network()
        model.second = checkpoint_wrapper(model.second, CheckpointImpl.REENTRANT)
        fully_shard([model.first, model.second], mesh=mesh())
        fully_shard(model.head, mesh=mesh(), ignored_params={model.head.bias})
        fully_shard(model.spare, mesh=mesh())
        fully_shard(model, mesh=mesh(), ignored_params={model.head.bias})
        if compression:
            attach(compression, model)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        return train(model, optimizer, range(2))

    assert_close(run(make("none")), run(None))


def test_two_forward_passes_or_a_gradient_of_the_input_make_no_second_exchange():
    def backward(model, step):
        (loss(model, step) + loss(model, step + 5)).backward()
        x = torch.ones(2, 48, requires_grad=True)
        torch.autograd.grad(model(x).sum(), x)

    compression, plain = make("none", momentum=0.9), shard(Network())
    nesterov = torch.optim.SGD(plain.parameters(), 0.05, 0.9, nesterov=True)
    wanted = train(plain, nesterov, range(2), backward)
    assert_close(train(*job(compression), range(2), backward), wanted)
    assert compression.stats().steps == 2


def test_resetting_fsdp_discards_what_was_accumulated(dense):
    model, optimizer = job(make("none"))
    model.set_requires_all_reduce(False)
    loss(model, 9).backward()
    model.reset_iter_state()
    model.set_requires_all_reduce(True)
    assert_close(train(model, optimizer, range(3)), dense)


def test_corrected_feedback_takes_each_weights_own_rate():
    compression, model = make("onebit", ef="corrected"), shard(Network())
    groups = [
        {"params": model.first.parameters()},
        {"params": model.second.parameters(), "lr": 0.5},
    ]
    optimizer = torch.optim.SGD(groups, 0.25)
    attach(compression, model, optimizer)
    train(model, optimizer, [0])
    tensors = compression.state_dict()["tensors"]
    assert [tensors[f"{layer}.weight"]["unit"] for layer in ("first", "second")] == [0.25, 0.5]


@pytest.mark.parametrize("back_end", ["torch", "triton"])
def test_the_device_path_gives_the_same_bits(back_end, monkeypatch):
    wanted = train(*job(make("onebit")), range(2))
    monkeypatch.setenv("HVD_COMPRESS_BACKEND", back_end)
    assert_identical(train(*job(make("onebit")), range(2)), wanted)


def test_a_model_may_be_attached_on_the_meta_device(dense):
    with torch.device("meta"):
        model = shard(Network())
    attach(make("none"), model)
    model.to_empty(device="cpu").load_state_dict(job()[0].state_dict())
    assert_close(train(model, torch.optim.SGD(model.parameters(), 0.05), range(3)), dense)


@pytest.mark.parametrize("what", ["model", "layer", "ddp"])
def test_compiling_changes_neither_names_nor_means(what, dense):
    compression, model = make("none"), Network()
    if what == "layer":
        model.second = torch.compile(model.second, backend="aot_eager")
    model = DistributedDataParallel(model, find_unused_parameters=True) if what == "ddp" else model
    model = model if what == "ddp" else shard(model)
    if what != "layer":
        model = torch.compile(model, backend="aot_eager")
    attach(compression, model)
    assert_close(train(model, torch.optim.SGD(model.parameters(), 0.05), range(3)), dense)
    assert compression.state_dict()["tensors"].keys() == dict(Network().named_parameters()).keys()
    assert compression.stats().steps == 3


def test_average_has_two_levels_and_needs_no_horovod():
    compression, tensors = make("onebit"), {"w": torch.from_numpy(normal((90, 100), RANK))}
    average(compression, tensors)
    shares = everyones(pending_share(compression.state_dict(), "w"))
    wanted = np.mean([normal((90, 100), rank) for rank in range(4)], 0)
    assert relative_error(tensors["w"].numpy() + sum(shares), wanted) < 1e-5
    assert_equal_on_all_ranks([tensors["w"].numpy()])
    assert "two levels, on 2 hosts of 2" in str(compression.stats())


def test_on_ddp_it_is_the_hook():
    model = DistributedDataParallel(Network(), find_unused_parameters=True)
    model.register_comm_hook(*ddp_hook(make("onebit"), model))
    wanted = train(model, torch.optim.SGD(model.parameters(), 0.05), range(3))
    assert_identical(train(*replicated(make("onebit")), range(3)), wanted)
    with pytest.raises(ValueError, match="already has"):
        attach(make("onebit"), model)


def test_a_mesh_may_hold_only_some_ranks_or_number_them_across_replicas(path):
    across = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("replicate", "shard"))
    stages = init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("stage", "replicate", "shard"))
    dist.new_group([0, 2])  # Now the ranks of a stage belong to different numbers of groups.
    for on in (across, stages["replicate", "shard"]):
        compression = make("none")
        assert_close(train(*job(compression, on=on), range(2)), train(*job(on=on), range(2)))
        own = path.with_name(f"state-{on.size()}-{on.mesh.min()}")
        hc.save(compression, own)
        hc.load(compression, own)
        assert compression.state_dict()["tensors"]["head.weight"]["step"] == 2


@pytest.mark.parametrize("grid", [[[0, 1], [2, 3]], [[0, 2], [1, 3]], [[0], [1], [2], [3]]])
def test_the_meshs_two_groups_carry_what_one_of_all_its_ranks_does(grid):
    on = DeviceMesh("cpu", grid)
    ours, whole = MeshGroup(connect(on.get_group(1)), connect(on.get_group(0))), connect()
    sizes = np.random.default_rng(0).integers(3, size=(4, 4)) * 5
    splits = sizes[RANK].tolist(), sizes[:, RANK].tolist()
    data = np.arange(40, dtype=np.uint8) + 40 * RANK
    for kind, *what in (
        ("allgather", data),
        ("alltoall", data),
        ("alltoall", data[: sum(splits[0])], splits),
    ):
        got, wanted = (group.run(Collective(group, kind, "name", *what)) for group in (ours, whole))
        assert (ours.rank, got.tolist()) == (RANK, wanted.tolist())


@pytest.mark.parametrize(
    ("name", "options", "route"),
    [
        ("onebit", {"momentum": 0.9, "weight_decay": 0.01, "exchange": "sharded"}, "file"),
        ("powersgd", {"warmup_steps": 1}, "file"),
        ("onebit", {}, "state_dict"),
        ("onebit", {}, "dcp"),
    ],
)
def test_a_resumed_run_is_bit_equal(name, options, route, path):
    first, second = make(name, **options), make(name, **options)
    model, optimizer = job(first)
    train(model, optimizer, range(3))
    if route == "state_dict":
        torch.save(first.state_dict(), buffer := io.BytesIO())
        second.load_state_dict(torch.load(io.BytesIO(buffer.getvalue())))
    twin, resumed = job(second)
    twin.load_state_dict(model.state_dict())
    if route == "file":
        hc.save(first, path)
        hc.load(second, path)
    if route == "dcp":
        dcp.save({"compression": first}, checkpoint_id=path)
        dcp.load({"compression": second}, checkpoint_id=path)
    assert_identical(train(twin, resumed, range(3, 6)), train(model, optimizer, range(3, 6)))


def test_auto_resumes_with_the_choice_of_its_own_shard(path):
    first, second = make("auto"), make("auto")
    train(*job(first), range(10))  # The first trial has ended, and each shard has its own times.
    job(second)
    hc.save(first, path)
    hc.load(second, path)
    decisions = everyones(first.state_dict()["decisions"])
    assert second.state_dict()["decisions"] == decisions[RANK] != decisions[RANK ^ 1]


def through_dcp(function):
    return lambda compression, path: function({"a": compression}, checkpoint_id=path)


@pytest.mark.parametrize(
    ("name", "save", "load"),
    [("powersgd", hc.save, hc.load), ("onebit", through_dcp(dcp.save), through_dcp(dcp.load))],
    ids=["file", "dcp"],
)
def test_the_pending_mean_follows_a_model_to_other_meshes_and_to_ddp(name, save, load, path):
    layouts = [
        lambda compression: job(compression, shard_placement_fn=by_columns),
        replicated,
        lambda compression: job(compression, on=mesh(4)),
        job,
        lambda compression: job(compression, on=mesh(4)),
        job,
    ]
    options = {"momentum": 0.9, "exchange": "sharded" if name == "onebit" else "auto"}
    old = make(name, **options)
    train(*job(old), range(2))
    for step, layout in enumerate(layouts, 2):
        save(old, path := path.with_name(str(step)))
        new = make(name, **options)
        model, optimizer = layout(new)
        load(new, path)
        for key in ("first.weight", "second.weight", "head.weight"):
            for kind in ("residual", "momentum"):
                assert_close(pending(new, key, kind), pending(old, key, kind), 1e-6)
        assert np.abs(pending(new, "second.weight")).max() > 1e-3
        assert_equal_on_all_ranks(train(model, optimizer, [step]))
        assert new.state_dict()["tensors"]["second.weight"]["step"] == step + 1
        old = new


def test_the_ranks_own_state_dicts_of_a_sharded_model_fit_another_mesh():
    """This is how Accelerate's files are read after a resize."""
    old, new = make("onebit"), make("onebit")
    train(*job(old), range(2))
    job(new, on=mesh(4))
    states = everyones({**old.state_dict(), "sharding": old._runtime.store.sharding.describe()})
    load_from(new, lambda: from_state_dicts(states), "the states")
    assert_close(pending(new, "second.weight"), pending(old, "second.weight"), 1e-6)


@pytest.mark.parametrize("replicas", [2, 4])
def test_the_first_sharded_checkpoint_still_loads(replicas):
    compression = make("onebit", exchange="sharded")
    job(compression, Network(width=9, hidden=11), on=mesh(replicas))
    hc.load(compression, FIXTURES / "fsdp-2.hvdc")
    wanted = np.load(FIXTURES / "fsdp-2.npz")
    assert_close([pending(compression, name) for name in wanted], wanted.values(), 1e-7)


def test_state_that_does_not_fit_is_refused_and_changes_nothing(path):
    compression, other = make("onebit"), make("onebit")
    train(*job(compression), range(2))
    train(*job(other, Network(width=66)), range(2))
    hc.save(other, path)
    before = pending(compression, "second.weight")
    with pytest.raises(ValueError, match="another model"):
        hc.load(compression, path)
    with pytest.raises(ValueError, match="Call attach first"):
        hc.load(make("onebit"), path)
    states = everyones(compression.state_dict())
    with pytest.raises(ValueError, match="different shards"):
        compression.load_state_dict(states[RANK ^ 1])
    assert_identical(pending(compression, "second.weight"), before)

    # Rank 0's state suits half of the ranks, and all must hear that it does not suit the others.
    fresh, model = make("onebit"), shard(Network())
    fresh.load_state_dict(states[0])
    with pytest.raises(ValueError, match="different shards"):
        attach(fresh, model)
    fresh.load_state_dict(states[RANK])
    attach(fresh, model)
    assert_identical(pending(fresh, "second.weight"), before)


@pytest.mark.parametrize("shape", [(4,), (1, 4)])
def test_with_no_replicas_it_names_the_mesh_to_use(shape, dense):
    model, optimizer = job(on=mesh(1) if len(shape) == 2 else init_device_mesh("cpu", shape))
    with pytest.raises(ValueError, match=r"spans 2 hosts.*weights cross.*device, \(2, 2\)"):
        attach(make("onebit"), model)
    assert_close(train(model, optimizer, range(3)), dense)


def test_wrong_arguments_are_refused_and_leave_the_model_as_it_was(dense):
    model, optimizer = job()
    partly = Network()
    fully_shard(partly.first, mesh=mesh())
    heavy = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9 * (RANK == 1))
    for error, text, *arguments in [
        (TypeError, "must be a compressor", model, make("onebit")),
        (TypeError, "must be an instance", hc.OneBit, model),
        (TypeError, "Wrap or shard it first", make("onebit"), Network()),
        (TypeError, "the whole model too", make("onebit"), partly),
        (TypeError, "torch optimizer", make("onebit"), model, model),
        (ValueError, "pass it optimizer=", make("onebit", ef="corrected"), model),
        (ValueError, "applied twice", make("onebit", momentum=0.9), model, heavy),
        (ValueError, "option seed", make("onebit", seed=RANK % 2), model),
    ]:
        with pytest.raises(error, match=text):
            attach(*arguments)
    attach(make("none"), model)
    with pytest.raises(ValueError, match="already has"):
        attach(make("none"), model)
    assert_close(train(model, optimizer, range(3)), dense)


def test_only_the_root_may_be_attached():
    model = job()[0]
    attach(make("none"), model.second)
    with pytest.raises(ValueError, match="root of the sharded model"):
        loss(model, 0).backward()
    with pytest.raises(ValueError, match="root of the sharded model"):
        attach(make("none"), model.first)


def test_hooks_that_would_see_one_replicas_gradient_are_refused():
    model = job()[0]
    model.set_all_reduce_hook(lambda gradient: None)
    with pytest.raises(ValueError, match="set_all_reduce_hook"):
        attach(make("none"), model)
    model = job(make("none"))[0]
    if RANK == 2:
        model.head.weight.register_post_accumulate_grad_hook(lambda weight: None)
    with pytest.raises(ValueError, match="register_post_accumulate_grad_hook"):
        loss(model, 0).backward()


def test_a_codec_that_fails_on_one_rank_raises_on_all_and_training_goes_on(dense):
    class Flaky(hc.Codec):
        name, biased = "flaky", False

        def packed_size(self, size, ctx):
            return 4 * size

        def pack(self, x, ctx):
            if failing:
                raise RuntimeError("out of luck")
            return x.view(np.uint8)

        def unpack(self, packed, size, ctx):
            return packed.view(np.float32)

    model, optimizer = job(hc.Compressor(Flaky(), min_bytes=0))
    failing = RANK == 1
    with pytest.raises(RuntimeError, match=r"out of luck|failed within this step"):
        loss(model, 9).backward()
    failing = False
    assert_close(train(model, optimizer, range(3)), dense)


@pytest.mark.parametrize(
    ("owner", "name", "steps_before"),
    [
        (back_ends, "choose", 0),
        (Arenas, "__init__", 0),
        (Arenas, "fit", 0),
        (Options, "current_scale", 1),
    ],
)
def test_a_failure_before_the_first_message_raises_on_all_and_training_goes_on(
    owner, name, steps_before, dense, monkeypatch
):
    def fail(*arguments):
        raise MemoryError("no room")

    model, optimizer = job(make("none"))
    train(model, optimizer, range(steps_before))
    with monkeypatch.context() as patch, pytest.raises((MemoryError, RuntimeError), match="room"):
        if RANK == 1:
            patch.setattr(owner, name, fail)
        train(model, optimizer, [9])
    assert_close(train(model, optimizer, range(steps_before, 3)), dense)


def test_after_an_error_in_backward_it_asks_for_a_reset():
    def after_an_error(compression):
        model, optimizer = job(compression)
        handle = model.second.register_full_backward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss(model, 9).backward()
        handle.remove()
        if compression:
            with pytest.raises(RuntimeError, match="reset_iter_state"):
                loss(model, 9)
        model.reset_iter_state()
        return train(model, optimizer, range(3))

    assert_close(after_an_error(make("none")), after_an_error(None))


def test_weights_that_a_pass_left_out_count_as_no_dense_bytes():
    train(*job(compression := make("onebit")), range(2))
    stats = compression.stats()
    assert (
        stats.tensors["spare.weight"].dense_bytes == 0 < stats.tensors["first.weight"].dense_bytes
    )
    assert "sends the whole model" in str(stats)


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (FSDPParamGroup, "finalize_backward", None),
        (FSDPParamGroup, "_all_reduce_process_group", None),
        (FSDPParamGroup, "_wait_for_post_backward", lambda self: None),
        (FSDPParamGroup, "post_backward", lambda self: None),
        (FSDPState, "_register_root_post_backward_final_callback", lambda self: None),
    ],
)
def test_an_unknown_fsdp_is_refused(owner, name, replacement, monkeypatch):
    model = job()[0]
    if replacement:
        monkeypatch.setattr(owner, name, replacement)
    else:
        monkeypatch.delattr(owner, name)
    with pytest.raises(RuntimeError, match=r"does not know torch .*pip install 'torch=="):
        attach(make("none"), model)
