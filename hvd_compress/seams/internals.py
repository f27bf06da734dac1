"""The private names of other packages that we rely on, and the check that they are still there.

Each front end checks its rows before it changes anything. Horovod has none, since only one release
of it is accepted. `tests/test_internals.py` finds a private name that this table lacks.
"""

from __future__ import annotations

import dis
import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

HOROVOD = "0.28.1"
#: The newest release of each package that the tests run on.
TESTED = {
    "torch": "2.16",
    "tensorflow": "2.22",
    "keras": "3.16",
    "tf_keras": "2.22",
    "transformers": "5.27",
    "accelerate": "1.16",
    "lightning": "2.6",
    "pytorch_lightning": "2.6",
    "lightning_fabric": "2.6",
}


class Has(NamedTuple):
    """A module, a class or its instances have these members. `owner` is a path in the package."""

    owner: str
    names: str
    since: tuple[int, ...] = ()


class Uses(Has):
    """A function, or a method of a class, looks up these names. So what we put there counts."""


_FSDP = "distributed.fsdp._fully_shard"
_MODULE, _STATE = "distributed.fsdp.FSDPModule", f"{_FSDP}._fsdp_state.FSDPState"
_GROUP, _PARAM = f"{_FSDP}._fsdp_param_group.FSDPParamGroup", f"{_FSDP}._fsdp_param.FSDPParam"
_DDP, _CALLBACK = "nn.parallel.DistributedDataParallel", "_root_post_backward_final_callback"
_AWAIT = "wait_for_gradient_reduction"
_CHECKPOINTS = (
    "_save_checkpoint _push_from_checkpoint _save_optimizer_and_scheduler "
    "_load_optimizer_and_scheduler"
)
_KERAS = (
    Has("optimizers.Optimizer", "_variables _var_key"),
    Has("optimizers.Optimizer", "_use_weight_decay _exclude_from_weight_decay"),
    Uses("optimizers.Optimizer", "_clip_gradients"),
    Has("optimizers.SGD", "momentums _learning_rate"),
    Has("optimizers.RMSprop", "_momentums"),
    Has("Model", "_flatten_layers"),
)
_TORCH = (
    Has("_C", "_current_graph_task_id _current_autograd_node _will_engine_execute_node"),
    Has("", "_foreach_mul_ _foreach_norm"),
    Has("autograd.Variable", "_execution_engine"),
    Uses("nn.utils.clip_grad_norm_", "_get_total_norm", since=(2, 6)),
    Has("distributed.distributed_c10d", "_get_default_group _get_default_store"),
    Has("distributed.ProcessGroup", "_get_sequence_number_for_group"),
    Has("Tensor", "_version _base _nnz _indices _values"),
    Has("_dynamo.eval_frame.OptimizedModule", "_orig_mod"),
    Has(
        "distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
)
NEEDS: dict[str, tuple[Has, ...]] = {
    "horovod.torch": (
        *_TORCH,
        Has("amp.GradScaler", "_unscale_grads_", since=(2, 3)),
        Uses("amp.GradScaler", "_unscale_grads_", since=(2, 3)),
    ),
    "ddp": (
        *_TORCH,
        Has(_DDP, "_build_params_for_reducer _get_ddp_logging_data"),
        Uses(_DDP, "_divide_by_initial_world_size _join_config"),
        Has(_DDP, "_use_python_reducer _comm_hooks", since=(2, 3)),
    ),
    "local steps under ddp": (
        Has("distributed.Reducer", "_update_process_group"),
        Has("distributed", "_broadcast_coalesced"),
        Uses(f"{_DDP}._default_broadcast_coalesced", "_distributed_broadcast_coalesced"),
    ),
    "replicate": (Has("distributed._composable.replicate:_ReplicateState", "_ddp lazy_init"),),
    "fsdp": (
        *_TORCH,
        Has(_MODULE, "_get_fsdp_state reset_iter_state"),
        Has(_STATE, f"_fsdp_param_groups _is_root _modules _state_ctx {_CALLBACK}"),
        Uses(f"{_STATE}._register{_CALLBACK}", _CALLBACK),
        Uses(_STATE, "pre_forward post_backward _reset_iter_state"),
        Has(f"{_STATE}Context", "post_backward_final_callback_queued"),
        Has(_GROUP, "fsdp_params mesh_info reduce_grads all_reduce_grads gradient_divide_factor"),
        Has(_GROUP, "pre_forward post_backward finalize_backward _wait_for_post_backward"),
        Has(_GROUP, "_reset_iter_state _all_reduce_hook _partial_reduce_output"),
        # If FSDP found its replicas in another way, its dense allreduce would go on unnoticed.
        Has(_GROUP, "_all_reduce_process_group"),
        Uses(f"{_GROUP}.post_backward", "_all_reduce_process_group _post_reduce_event"),
        Uses(f"{_GROUP}._wait_for_post_backward", "_post_reduce_event wait_event"),
        Has(_PARAM, "sharded_param sharded_size fsdp_placement mp_policy _module_info"),
        Has(f"{_FSDP}._fsdp_param.ParamModuleInfo", "module param_name"),
        Has(f"{_FSDP}._fsdp_common.HSDPMeshInfo", "mesh replicate_mesh_dim shard_mesh_dim"),
        Has(f"{_FSDP}._fsdp_common.HSDPMeshInfo", "replicate_process_group shard_process_group"),
        Has("Tensor", "_post_accumulate_grad_hooks"),
        Has(_STATE, f"finalize_backward {_AWAIT}", since=(2, 15)),
        Uses(_MODULE, "finalize_backward", since=(2, 15)),
        Uses(f"{_FSDP}._fully_shard._GradientReductionHandleImpl", _AWAIT, since=(2, 15)),
        Has(f"{_STATE}Context", "manual_backward_finalization_active", since=(2, 15)),
        Has(_PARAM, "unsharded_grad_dtype", since=(2, 15)),
        Has(_GROUP, "_all_reduce_comm", since=(2, 16)),
    ),
    "accelerate": (
        Has("Accelerator", "_models _optimizers _custom_objects"),
        Has("Accelerator", "is_fsdp2 parallelism_config ddp_handler"),
        Uses("Accelerator", "_is_accelerate_prepared"),
        Has("optimizer.AcceleratedOptimizer", "optimizer"),
    ),
    "transformers": (
        Has("Trainer", _CHECKPOINTS),
        Uses("Trainer", _CHECKPOINTS),
        Uses("trainer_jit_checkpoint.JITCheckpointCallback", "jit_manager"),
        Uses(
            "trainer_jit_checkpoint.CheckpointManager", "_enable_checkpoint is_checkpoint_requested"
        ),
    ),
    "lightning": (
        Has("Trainer", "_logger_connector _signal_connector"),
        Uses("trainer.connectors.signal_connector._SignalConnector", "_slurm_sigusr_handler_fn"),
        Has("trainer.connectors.logger_connector._LoggerConnector", "should_update_logs"),
        Has("loops._FitLoop", "_should_accumulate"),
        Has("strategies.DDPStrategy", "_ddp_comm_hook"),
    ),
    "fabric": (
        Has("Fabric", "_models_setup"),
        Has("wrappers._FabricModule", "_forward_module _strategy"),
    ),
    "graph order": (Has("Operation", "_add_control_input _control_outputs"),),
    "tensorflow": (
        Uses("compat.v1.train.AdamOptimizer", "_lr"),
        Uses("compat.v1.train.RMSPropOptimizer", "_learning_rate"),
    ),
    "keras 3": (
        *_KERAS,
        Has("optimizers.Optimizer", "_trainable_variables _trainable_variables_indices"),
        Has("optimizers.Optimizer", "_get_variable_index _accumulated_gradients"),
        Has("optimizers.Optimizer", "_iterations", since=(3, 5)),
        Uses("layers.BatchNormalization", "_moments"),
        Uses("optimizers.Optimizer", "_backend_update_step"),
        Uses("Model", "_resolve_auto_jit_compile"),
    ),
    "keras 2": (
        *_KERAS,
        Has("optimizers.Optimizer", "_index_dict _self_unconditional_checkpoint_dependencies"),
        Has("optimizers.legacy.Optimizer", "_name _decayed_lr _create_all_weights"),
        Uses("optimizers.Optimizer", "_internal_apply_gradients"),
        Uses("optimizers.legacy.Optimizer", "_prepare _decayed_lr _transform_gradients"),
    ),
}


def check(front_end: str, package: str) -> None:
    """Raise unless the installed `package` has all that this front end needs of it."""
    release = tuple(map(int, re.findall(r"\d+", _version(package))[:2]))
    for need in NEEDS[front_end]:
        if release < need.since:
            continue
        path = f"{package}.{need.owner}".rstrip(".")
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            raise changed(package, f"{path} is missing") from error
        holds, fault = (_uses, "no longer uses") if isinstance(need, Uses) else (_has, "lacks")
        for name in need.names.split():
            if not holds(owner, name):
                raise changed(package, f"{path.rpartition('.')[2]} {fault} {name}")


def changed(package: str, fault: str) -> RuntimeError:
    """The error for a release of `package` that we cannot serve."""
    name = package.partition(".")[0]
    if name == "horovod":
        fix = f"Install Horovod {HOROVOD} with `hvd-compress install-horovod --force`."
    else:
        wanted = f"{name.replace('_', '-')}=={TESTED[name]}.*"
        fix = f"Install a release that it was tested with: pip install '{wanted}'"
    return RuntimeError(f"hvd_compress does not know {name} {_version(name)}: {fault}. {fix}")


def package_of(owner: object) -> str:
    """The package that a module or a class comes from, also if the user has subclassed it."""
    homes = [base.__module__ for base in getattr(owner, "__mro__", ())] or [vars(owner)["__name__"]]
    names = (home.partition(".")[0] for home in homes)
    return next(name for name in names if name in (*TESTED, "horovod"))


def _version(package: str) -> str:
    return str(importlib.import_module(package.partition(".")[0]).__version__)


def _has(owner: object, name: str) -> bool:
    if hasattr(owner, name):
        return True
    # An instance's attributes show only as a dataclass's fields, or where a method assigns them.
    return name in getattr(owner, "__dataclass_fields__", ()) or any(
        (instruction.opname, instruction.argval) == ("STORE_ATTR", name)
        for code in _code_of(owner)
        if name in code.co_names
        for instruction in dis.get_instructions(code)
    )


def _uses(owner: object, name: str) -> bool:
    return any(name in code.co_names for code in _code_of(owner))


def _code_of(owner: object) -> Iterator[CodeType]:
    """The code of a function, or of all the methods of a class."""
    methods = [member for base in getattr(owner, "__mro__", ()) for member in vars(base).values()]
    for function in map(inspect.unwrap, filter(inspect.isfunction, methods or [owner])):
        if inspect.isfunction(function):
            yield function.__code__
