"""Every private name of torch that kbench uses. Checked on torch 2.11, 2.14 and 2.16."""

import contextlib
import ctypes
import functools
import gc
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.utils import _pytree

# A profiler range that costs a tenth of record_function. Kineto files it among the operators.
light_range: Callable[[str], contextlib.AbstractContextManager[Any]] = torch._C._profiler._RecordFunctionFast

_OPERATOR_CALL_CODE = torch._ops.OpOverload.__call__.__code__


def unrecorded_operator_name(callee: object, caller: FrameType) -> str | None:
    """The custom operator behind `callee`, if torch dispatches it in Python, where Kineto records nothing (2.14 on)."""
    if caller.f_code is not _OPERATOR_CALL_CODE:
        return None
    operator = caller.f_locals["self"]
    is_dispatched_in_python = getattr(operator, "_pyobj_dispatcher", None) is not None
    return operator._schema.name if is_dispatched_in_python and callee is operator._op else None


def aten_overloads(name: str) -> list[Any]:
    """Those that go through the dispatcher. `torch.ops.aten` also holds TorchScript's built-ins, such as `save`."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    overloads = [schema.overload_name for schema in schemas]
    return [
        getattr(getattr(torch.ops.aten, name), overload or "default")
        for overload in overloads
        if torch._C._dispatch_has_kernel(f"aten::{name}.{overload}".removesuffix("."))
    ]


def schema_of(overload: Any) -> Any:
    return overload._schema


def is_profiler_running() -> bool:
    on_this_thread = torch.autograd._profiler_enabled()
    in_this_process = torch.autograd.profiler._is_profiler_enabled
    return on_this_thread or in_this_process or _is_profiler_warming_up()


def _is_profiler_warming_up() -> bool:
    """In its warmup steps a scheduled profiler holds Kineto and sets no flag, and would crash after a capture."""
    if "ProfilerStep" not in torch.autograd.profiler.KinetoStepTracker._step_dict:
        return False
    return any(
        found.current_action == torch.profiler.ProfilerAction.WARMUP
        and found.profiler
        and not found.profiler.kineto_results
        for found in gc.get_referrers(torch.profiler.profile)
        if type(found) is torch.profiler.profile
    )


def all_threads_config() -> Any:
    """The profiler's `experimental_config` that records every thread."""
    return torch._C._profiler._ExperimentalConfig(profile_all_threads=True)


def recording_compiled_kernels() -> contextlib.AbstractContextManager[Any]:
    """The CPU kernels that torch.compile builds meanwhile will record themselves in Kineto."""
    from torch._inductor import config

    return config.patch({"cpp.enable_kernel_profile": True})


def gpus_in_use() -> list[int]:
    """Those on which this process has a context. Touching another would make one, and take its memory."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [index for index in range(count) if torch._C._cuda_hasPrimaryContext(index)]


def spin_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def is_gradient_wanted(leaf_node: Any) -> bool:
    """Whether the backward pass that is running has been asked for the gradient of this node's tensor."""
    try:
        return torch._C._will_engine_execute_node(leaf_node)
    except RuntimeError:  # raised for an input of torch.autograd.grad
        return True


def write_count(tensor: torch.Tensor) -> int:
    """Rises when torch writes to `tensor`. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


@functools.cache
def c_interface() -> ctypes.CDLL:
    """The stable C functions. A look-up in this library also searches those that it links to."""
    return ctypes.CDLL(torch._C.__file__)


def leaves_of(nested: Any) -> list[Any]:
    """What `nested` holds in its tuples, lists, dicts and model outputs."""
    return _pytree.tree_leaves(nested)


def map_leaves(function: Callable[[Any], Any], nested: Any) -> Any:
    return _pytree.tree_map(function, nested)


def active_mode_count() -> int:
    """How many modes, which see or replace every operator, are in force on this thread."""
    return torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack()


def end_modes_above(count: int) -> None:
    while active_mode_count() > count:
        if torch._C._len_torch_dispatch_stack():
            torch._C._pop_torch_dispatch_stack(None)
        else:
            torch._C._pop_torch_function_stack()


def forget_compiled_code() -> None:
    """Past a few shapes of one function, torch.compile turns to general kernels, and then silently to eager."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def allowing_compilations(count: int) -> contextlib.AbstractContextManager[Any]:
    """Meanwhile torch.compile builds up to `count` times as many forms of a function before it turns to eager."""
    from torch._dynamo import config

    limits = ("recompile_limit", "accumulated_recompile_limit")
    return config.patch({name: count * getattr(config, name) for name in limits})


def tensors_in(nested: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(nested) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], Any], nested: Any) -> Any:
    """`nested`, with `function` applied to each tensor in it."""
    return _pytree.tree_map_only(torch.Tensor, function, nested)
