"""Jobs that call nothing of ours, under `hvd-compress run onebit,ef=corrected`."""

import functools
import pickle

import accelerate
import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hvd_compress as hc
from hvd_compress.torch import attach
from tests import trainers
from tests.support import assert_same_bits, make
from tests.trainers import TRAINERS, Job, Network
from tests.unedited import LOOPS, plain, train

from .cases_trainers import folder  # noqa: F401
from .fsdp_world import RANK, assert_close


def same():
    return hc.OneBit(ef="corrected")


@functools.cache
def dense():
    return LOOPS["ddp"](lambda model, optimizer: model.register_comm_hook(None, allreduce_hook))


def test_a_plain_loop_is_told_once_of_its_resume(capfd):
    LOOPS["ddp"](), LOOPS["fsdp"]()
    assert capfd.readouterr().err.count("a resume starts the residuals from zero") == (RANK == 0)


def test_a_subclass_may_describe_itself_by_its_own_fields():
    class Named(hc.OneBit):
        def __init__(self, name):
            super().__init__()
            self.name = name

        def __repr__(self):
            return self.name

    assert repr(Named("mine")) == "mine"


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_gets_the_bits_of_attach_and_keeps_its_own_choice(name):
    got = LOOPS[name]()
    assert_same_bits(got, LOOPS[name](functools.partial(attach, same())))
    assert_close([LOOPS[name](functools.partial(attach, make("none")))], [dense()])
    assert abs(got - dense()).max() > 1e-3


@pytest.mark.parametrize("run", TRAINERS.values(), ids=TRAINERS)
@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp"])
def test_a_trainer_gets_the_bits_of_attach_and_resumes(run, sharded, folder):  # noqa: F811
    whole, wanted = run(Job(folder(), sharded=sharded)), run(Job(folder(), same(), sharded=sharded))
    assert_same_bits(whole.weights, wanted.weights)
    assert wanted.compression.stats().steps == trainers.STEPS
    assert RANK or whole.logs[0]["compression_ratio"] == wanted.logs[0]["compression_ratio"] > 10
    assert_same_bits(
        run(Job(folder(), None, whole.checkpoint, sharded=sharded)).weights, whole.weights
    )


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp"])
@trainers.fresh_accelerate()
def test_a_script_may_attach_to_what_accelerate_has_prepared(sharded, tmp_path):
    trainers.set_up(Job(tmp_path, sharded=sharded), trainer := accelerate.Accelerator(cpu=True))
    model, optimizer = trainer.prepare(
        network := Network(), torch.optim.AdamW(network.parameters())
    )
    attach(make("none"), model, optimizer)
    assert_close([train(model, optimizer)], [dense()])


def test_a_copy_of_a_model_is_compressed_and_its_pickle_needs_nothing_of_ours():
    stored = pickle.dumps(DistributedDataParallel(Network()))
    assert b"hvd_compress" not in stored
    assert_same_bits(plain(lambda model: pickle.loads(stored))(), LOOPS["ddp"]())


def test_a_built_in_hook_is_kept():
    def register(model, optimizer):
        model._register_builtin_comm_hook(torch.distributed.BuiltinCommHookType.ALLREDUCE)

    assert_same_bits(LOOPS["ddp"](register), dense())


def test_a_model_that_cannot_be_served_trains_dense():
    loop = plain(lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))))
    assert_close([loop()], [dense()])
