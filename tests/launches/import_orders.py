"""Makes a compressor and imports the given modules in every order, each in a fresh fork."""

import importlib
import itertools
import multiprocessing
import sys

import tensorflow  # noqa: F401  The forks share this slow import.


def take(steps):
    for step in steps:
        importlib.import_module(step) if step else importlib.import_module("hvd_compress").OneBit()
        if {"hvd_compress", "horovod.tensorflow.keras"} <= sys.modules.keys():
            sys.modules["horovod.tensorflow.keras"].callbacks.BestModelCheckpoint()
    for name in ("horovod.tensorflow", "horovod._keras"):
        assert name in sys.modules["hvd_compress.seams"]._installed


for order in itertools.permutations([None, *sys.argv[1:]]):
    (process := multiprocessing.get_context("fork").Process(target=take, args=[order])).start()
    process.join()
    assert process.exitcode == 0, order
