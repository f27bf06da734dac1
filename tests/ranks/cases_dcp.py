"""Resumes through `torch.distributed.checkpoint`, on 4 ranks that are grouped in several ways."""

import functools

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hvd_compress as hc
from hvd_compress.torch import attach
from tests.support import FIXTURES, normal

from .cases_fsdp import path, pending  # noqa: F401
from .fsdp_world import RANK, assert_close, mesh


@functools.cache
def transposed():
    return DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("replicate", "shard"))


LAYOUTS = {
    "ddp": DistributedDataParallel,
    "fsdp": lambda model: fully_shard(model, mesh=mesh()),
    "transposed": lambda model: fully_shard(model, mesh=transposed()),
    "pairs": lambda model: DistributedDataParallel(model, process_group=mesh().get_group(1)),
    "across": lambda model: DistributedDataParallel(model, process_group=mesh().get_group(0)),
}


class Job:
    """A model whose weights never move, so that any state fits them."""

    def __init__(self, layout, seed=None):
        torch.manual_seed(0)
        self.model = LAYOUTS[layout](torch.nn.Linear(32, 32, False))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0)
        self.compression = hc.OneBit(min_bytes=0)
        attach(self.compression, self.model, self.optimizer)
        if seed is not None:
            self.step(seed)

    def step(self, seed=9):
        self.model(torch.from_numpy(normal((8, 32), seed, RANK))).sin().sum().backward()
        self.optimizer.step()

    def pending(self, ranks=range(4)):
        """The mean residual of the model that these ranks train."""
        return pending(self.compression, "weight", ranks=ranks)

    def is_fresh(self):
        return not self.compression.state_dict()["tensors"]["weight"]["arrays"]


class Holder:
    """A user's `Stateful` around compressors."""

    def __init__(self, **jobs):
        self.parts = {name: job.compression for name, job in jobs.items()}

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


@pytest.fixture
def save(path):  # noqa: F811
    return functools.partial(dcp.save, checkpoint_id=path)


@pytest.fixture
def load(path, recwarn):  # noqa: F811
    def run(state, **how):
        """Gives the warning that the residuals are lost, if this rank gets one."""
        recwarn.clear()
        dcp.load(state, **{"checkpoint_id": path, **how})
        return "".join(filter(lambda text: "from zero" in text, (str(w.message) for w in recwarn)))

    return run


def test_the_state_of_two_ranks_in_format_1_is_shared_out(load):
    job = Job("fsdp")
    assert not load({"compression": job.compression}, checkpoint_id=FIXTURES / "trainers-1/dcp")
    wanted = np.load(FIXTURES / "trainers-1" / "residuals.npy").mean(0)
    assert_close([job.pending().ravel()], [wanted], 1e-7)


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("layouts", ["ddp ddp fsdp ddp", "ddp fsdp fsdp transposed"])
def test_each_of_two_compressors_gets_its_own_state_on_a_new_mesh(layouts, held, save, load):
    def state(a, b):
        return {"both": Holder(a=a, b=b)} if held else {"a": Holder(x=a), "b": b.compression}

    first, second, *later = layouts.split()
    old, new = [Job(first, 1), Job(second, 2)], list(map(Job, later))
    save(state(*old))
    assert not load(state(*new))
    for ours, theirs in zip(new, old):
        assert_close([ours.pending()], [theirs.pending()], 1e-6)
        assert np.abs(ours.pending()).max() > 0.1
        ours.step()


@pytest.mark.parametrize("planner", [None, lambda: dcp.DefaultLoadPlanner(allow_partial_load=True)])
def test_a_compressor_that_is_new_starts_from_zero_beside_one_that_resumes(planner, save, load):
    old, kept, new = Job("ddp", 1), Job("fsdp"), Job("ddp")
    save({"a": old.compression})
    state = {"a": kept.compression, "b": new.compression, "c": Holder(again=new)}
    warning = load(state, planner=planner and planner())
    assert_close([kept.pending()], [old.pending()], 1e-6)
    assert new.is_fresh() and bool(warning) == (RANK == 0)


@pytest.mark.parametrize("planner", [lambda: None, dcp.DefaultLoadPlanner])
def test_stages_with_keys_of_their_own_resume_on_each_others_ranks(planner, save, load):
    old, new = Job("pairs", 1), Job("across")
    save({f"stage {RANK // 2}": old.compression})
    assert not load({f"stage {RANK % 2}": new.compression}, planner=planner())
    for before, after in (([0, 1], [0, 2]), ([2, 3], [1, 3])):
        assert_close([new.pending(after)], [old.pending(before)], 1e-6)
    new.step()


@pytest.mark.parametrize(("after", "warned"), [("ddp", [0]), ("across", [0, 1])])
def test_two_models_under_one_key_are_not_taken_for_one(after, warned, save, load):
    save({"a": Job("pairs", 1).compression})
    warning = load({"a": (job := Job(after)).compression})
    assert job.is_fresh() and ("one model's" in warning) == (RANK in warned)
    job.step()


class Renamer(Holder):
    """It also passes over an empty state."""

    def state_dict(self):
        state = self.parts["job"].state_dict()
        return {f"{key.replace(' ', '_')}.x": value for key, value in state.items()}

    def load_state_dict(self, state):
        if state:
            self.parts["job"].load_state_dict({k[:-2].replace("_", " "): state[k] for k in state})


@pytest.mark.parametrize("savers", [2, 4])
def test_a_wrapper_may_rename_the_keys(savers, save, load):
    old, new = Job("pairs" if savers == 2 else "ddp", 1), Job("ddp")
    if savers > RANK:
        save({"a": Renamer(job=old)}, process_group=old.model.process_group)
    dist.barrier()
    assert not load({"a": Renamer(job=new)})
    assert_close([new.pending()], [old.pending(range(savers))], 1e-6)


def test_a_wrapper_that_applies_another_jobs_state_later_leaves_all_ranks_alike(load, recwarn):
    holder, kept = Holder(compression=(job := Job("ddp", 1))), {}
    holder.load_state_dict, holder.state_dict = kept.update, job.compression.state_dict
    load({"compression": holder}, checkpoint_id=FIXTURES / "trainers-1/dcp")
    job.compression.load_state_dict(kept)
    assert job.is_fresh() and len(recwarn) == (RANK == 0)
    job.step()


def test_a_rank_with_no_model_holds_up_no_other(save, load):
    save({"a": (old := Job("ddp", 1)).compression})
    job = Job("pairs")
    load({"a": job.compression if RANK < 2 else hc.OneBit()})
    assert_close([job.pending([0, 1])], [old.pending()], 1e-6)


@pytest.mark.parametrize("how", ["unattached", "alone"])
def test_a_load_that_cannot_share_the_state_out_says_how(how, load):
    compression = Job("ddp").compression if how == "alone" else hc.OneBit()
    if how == "unattached" or RANK == 0:
        where = {"checkpoint_id": FIXTURES / "trainers-1/dcp", "no_dist": how == "alone"}
        assert ("Call attach" in load({"compression": compression}, **where)) == (RANK == 0)
    dist.barrier()


def test_shards_of_format_3_start_from_zero_on_another_mesh(save, load, monkeypatch):
    """That format does not say how the weights were cut."""
    monkeypatch.setattr("hvd_compress.checkpoint.dcp.with_sharding", lambda state, store: state)
    save({"a": (old := Job("fsdp", 1)).compression})
    same, other = Job("fsdp"), Job("transposed")
    assert not load({"a": same.compression})
    assert_close([same.pending()], [old.pending()], 0)
    assert bool(load({"a": other.compression})) == (RANK == 0) and other.is_fresh()
    other.step()


def test_the_state_of_another_codec_is_refused_on_all_ranks(save, load):
    save({"a": Job("ddp", 1).compression})
    attach(compression := hc.TopK(0.1), LAYOUTS["fsdp"](torch.nn.Linear(32, 32, False)))
    with pytest.raises(ValueError, match=r"compressor='onebit'.*delete the compressor from"):
        load({"a": compression})
