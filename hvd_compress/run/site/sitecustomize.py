"""Python runs this first in every process under `hvd-compress run`.

It imports nothing of ours or of a framework. It wraps a few functions once their modules are
imported, and only a call of one of those, which is a sign of training, imports the rest.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would take longer than all the rest.
if TYPE_CHECKING:
    from typing import Any

_OPTIMIZERS = "DistributedOptimizer PartialDistributedOptimizer DistributedGradientTape load_model"
_TENSORFLOW = dict.fromkeys(_OPTIMIZERS.split(), "horovod:distribute_in_tensorflow")
#: For each module, its functions and what takes their calls, in `hvd_compress.run`.
_HOOKS = {
    "hvd_compress.compressors": {"Compressor.__init__": "job:make_compressor"},
    "torch.optim.optimizer": {"Optimizer.__init__": "torch:make_optimizer"},
    "torch.nn.parallel.distributed": {
        "DistributedDataParallel.__init__": "torch:make_ddp",
        "DistributedDataParallel.__setstate__": "torch:make_ddp",
        "DistributedDataParallel.register_comm_hook": "torch:register_hook",
        "DistributedDataParallel._register_builtin_comm_hook": "torch:register_built_in_hook",
    },
    "torch.distributed._composable.replicate": {"_ReplicateState.init": "torch:replicate"},
    "torch.distributed.fsdp._fully_shard._fsdp_state": {"FSDPState._lazy_init": "torch:start_fsdp"},
    "torch.distributed.fsdp.fully_sharded_data_parallel": {
        "FullyShardedDataParallel.__init__": "torch:make_first_fsdp"
    },
    "accelerate.accelerator": {"Accelerator.__init__": "torch:make_accelerator"},
    "transformers.trainer": {"Trainer.train": "torch:train"},
    "lightning.pytorch.trainer.trainer": {"Trainer._run": "torch:fit"},
    "pytorch_lightning.trainer.trainer": {"Trainer._run": "torch:fit"},
    "horovod.torch.optimizer": {"DistributedOptimizer": "horovod:distribute_in_torch"},
    "horovod.tensorflow": _TENSORFLOW,
    "horovod.tensorflow.keras": _TENSORFLOW,
    "horovod.keras": _TENSORFLOW,
}
_hooks: dict[str, Any] = {}


class _Watcher:
    """Lets the usual finders load a module, then wraps its functions."""

    _finding = ""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in _HOOKS or name == self._finding:
            return None
        import importlib.util

        self._finding = name
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding = ""
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: Any) -> None:
                execute(module)
                for function, hook in _HOOKS[name].items():
                    _wrap(module, function, hook)
                # Some of Horovod's classes cannot be made on Keras 3 until this has mended them.
                if name == "horovod.tensorflow" and importlib.util.find_spec("hvd_compress"):
                    importlib.import_module("hvd_compress")

            spec.loader.exec_module = execute_and_wrap
        return spec


def _wrap(module: Any, function: str, hook: str) -> None:
    import functools

    kind, _, name = function.rpartition(".")
    owner = getattr(module, kind, None) if kind else module
    if owner is None or (original := vars(owner).get(name)) is None:
        return

    @functools.wraps(original)
    def seam(*args: object, **kwargs: object) -> Any:
        if hook not in _hooks:
            _hooks[hook] = _find(hook)
        return _hooks[hook](original, *args, **kwargs)

    # Without this, `tf.function` would try to convert all that it calls.
    vars(seam)["autograph_info__"] = None
    setattr(owner, name, seam)


def _find(hook: str) -> Any:
    import contextlib
    import importlib.util
    import pkgutil

    if importlib.util.find_spec("hvd_compress"):
        return pkgutil.resolve_name(f"hvd_compress.run.{hook}")
    if not _hooks:
        text = (
            f"Nothing is compressed, since {sys.executable} lacks hvd_compress. Install it there."
        )
        print(f"hvd-compress: {text}", file=sys.stderr, flush=True)
        with contextlib.suppress(OSError):
            os.remove(os.environ.get("HVD_COMPRESS_RUN_FILE", ""))
    return lambda original, /, *args, **kwargs: original(*args, **kwargs)


def _run_the_users_own() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if "HVD_COMPRESS_RUN" in os.environ:
        sys.meta_path.insert(0, _Watcher())
    _run_the_users_own()
