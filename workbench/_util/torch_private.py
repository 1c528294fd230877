"""Every private torch call of this package, so that a new release of torch is checked in one place."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from types import FunctionType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch import _disable_dynamo as disable_dynamo
from torch._C import DisableTorchFunction, DispatchKey, DispatchKeySet
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor, fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree as pytree
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_dispatch_modes

# Ops and the dispatcher

TO_COPY = torch.ops.aten._to_copy.default


def schema_of(op: Any) -> Any:
    return op._schema


def has_kernel(op: Any) -> bool:
    return torch._C._dispatch_has_kernel(op.name())


def is_composite(op: Any) -> bool:
    """Whether it only calls other ops."""
    has, name = torch._C._dispatch_has_kernel_for_dispatch_key, op.name()
    return (
        has_kernel(op)
        and has(name, DispatchKey.CompositeImplicitAutograd)
        and not (has(name, "CPU") or has(name, "CUDA"))
    )


def call_composite(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the op's CompositeImplicitAutograd kernel, whatever else is registered for it."""
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def clear_dispatch_cache(op: Any) -> None:
    """That is where tracing remembers which kernel it found."""
    op._dispatch_cache.clear()


def without_torch_function_check(function: Any) -> Any:
    """A copy of one of torch's Python functions that skips `__torch_function__`, so a mode can stay on inside it."""
    checks = {name: lambda *_: False for name in function.__globals__ if name.startswith("has_torch_function")}
    copy = FunctionType(function.__code__, function.__globals__ | checks, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@contextmanager
def cuda_autocast_allowed() -> Iterator[None]:
    """Inside it, `torch.autocast("cuda")` does not turn itself off for want of a GPU."""
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(mock.patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False))
            stack.enter_context(mock.patch("torch.cuda.is_bf16_supported", return_value=True))
            # A checkpoint that is given no tensor by position restores this device's autocast.
            stack.enter_context(mock.patch.object(checkpoint.DefaultDeviceType, "_default_device_type", "cuda"))
        yield


@contextmanager
def autocast_taking_meta(rename: Callable[[str], str], on_cache_cleared: Callable[[], None]) -> Iterator[None]:
    """Inside it, for the whole process, autocast takes each device type as `rename` gives it.

    `custom_fwd` casts meta tensors too. A function that was imported by name, from torch, stays as it is.
    """
    import torch._dynamo  # on import it lists the functions that it may fold, which must be the originals

    cast, clear_cache = torch.amp.autocast_mode._cast, torch.clear_autocast_cache

    def renaming(function: Any, position: int = 0) -> Any:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if "device_type" in kwargs:
                kwargs["device_type"] = rename(kwargs["device_type"])
            elif len(args) > position:
                args = (*args[:position], rename(args[position]), *args[position + 1 :])
            return function(*args, **kwargs)

        return call

    def cast_meta_too(value: Any, device_type: str, dtype: torch.dtype) -> Any:
        return cast(value, "meta" if isinstance(value, Tensor) and value.is_meta else device_type, dtype)

    def clear_both_caches() -> None:
        clear_cache()
        on_cache_cleared()

    with (
        mock.patch("torch.autocast.__init__", renaming(torch.autocast.__init__, 1)),
        mock.patch("torch.is_autocast_enabled", renaming(torch.is_autocast_enabled)),
        mock.patch("torch.get_autocast_dtype", renaming(torch.get_autocast_dtype)),
        mock.patch("torch.amp.is_autocast_available", renaming(torch.amp.is_autocast_available)),
        mock.patch("torch.amp.autocast_mode._cast", cast_meta_too),
        mock.patch("torch.clear_autocast_cache", clear_both_caches),
    ):
        yield


def fused_sdpa_choice(*inputs: Any, enable_gqa: bool) -> int:
    """The value of the `SDPBackend` that torch would choose."""
    return torch._fused_sdp_choice(*inputs, enable_gqa=enable_gqa)


# Tensors and modules


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def reads_values(call: Callable[[], Any]) -> bool:
    """Whether `call` needs the values of tensors that it makes, and not only their shapes."""
    try:
        with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
            call()
    except Exception as error:
        return isinstance(error, fake_tensor.DataDependentOutputException | fake_tensor.DynamicOutputShapeException)
    return False


def is_graph_tracing() -> bool:
    """Whether `make_fx`, `torch.jit.trace` or a `FakeTensorMode` is at work."""
    keys = torch._C._TorchDispatchModeKey
    return torch.jit.is_tracing() or any(torch._C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY))


def version_of(tensor: Tensor) -> int:
    """Counts the in-place changes of a tensor that is no inference tensor."""
    return tensor._version


def addmm_gelu_tanh(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """For CUDA tensors, in cuBLASLt's epilogue, with no backward. On a CPU, the same op computes GELU's exact form."""
    return torch._addmm_activation(bias, x, weight, use_gelu=True)


def has_forward_hooks(module: nn.Module) -> bool:
    return len(module._forward_hooks) > 0 or len(module._forward_pre_hooks) > 0


def has_any_hooks(module: nn.Module) -> bool:
    forward = len(module._forward_hooks) + len(module._forward_pre_hooks)
    return forward + len(module._backward_hooks) + len(module._backward_pre_hooks) > 0


def global_module_hooks() -> list[Callable[..., Any]]:
    """Those that run for every module, forward or backward."""
    registry = nn.modules.module
    return [
        *registry._global_forward_pre_hooks.values(),
        *registry._global_forward_hooks.values(),
        *registry._global_backward_pre_hooks.values(),
        *registry._global_backward_hooks.values(),
    ]


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """As `parameters(recurse=False)`, in a tenth of the time."""
    return [parameter for parameter in module._parameters.values() if parameter is not None]


def silence_forward_hooks(module: nn.Module) -> None:
    """It still has as many hooks, but they do nothing."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        hooks.update(dict.fromkeys(hooks, lambda *_: None))


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` was called."""
    return module._compiled_call_impl is not None


def submodule_or_none(module: Any, path: str) -> Any:
    """As `get_submodule`, in a tenth of the time."""
    for name in path.split("."):
        if (module := module._modules.get(name)) is None:
            break
    return module


@contextmanager
def uninitialized_memory_filled() -> Iterator[None]:
    """Inside it, `torch.empty` fills with NaN. The public switch for deterministic mode would import Inductor."""
    mode = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    fill = torch._C._get_deterministic_fill_uninitialized_memory()
    with ExitStack() as stack:
        stack.callback(torch._C._set_deterministic_algorithms, mode, warn_only=warn_only)
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        stack.callback(torch._C._set_deterministic_fill_uninitialized_memory, fill)
        torch._C._set_deterministic_fill_uninitialized_memory(True)
        yield


# Autograd and checkpoints


def checkpoint_methods() -> list[tuple[type, str]]:
    """Of the non-reentrant kind and the reentrant one. Each takes the checkpointed function second."""
    return [(checkpoint._CheckpointFrame, "__init__"), (checkpoint.CheckpointFunction, "forward")]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def current_autograd_node() -> Any:
    """The one whose backward this thread is running, or None."""
    return torch._C._current_autograd_node()


def next_sequence_number() -> int:
    """That of the next autograd node that this thread makes."""
    return torch.autograd._get_sequence_nr()


def sequence_number_of(node: Any) -> int:
    return int(node._sequence_nr())


def in_checkpoint_recomputation() -> bool:
    """Whether this thread is inside the second forward pass of either kind of checkpoint."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if (node := current_autograd_node()) is None:
        return False
    reentrant = isinstance(node, checkpoint.CheckpointFunction._backward_cls)  # type: ignore[attr-defined]
    return reentrant or (hooks is not None and getattr(hooks[0], "__module__", None) == checkpoint.__name__)


# torch.compile


def dynamo_is_loaded() -> bool:
    """If not, nothing has been compiled, and importing it would cost seconds."""
    return "torch._dynamo" in sys.modules


class EagerDispatchMode(TorchDispatchMode):
    """Not hidden from torch.compile, as other modes are, so it does not import that."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextmanager
def compiled_code_run_eagerly() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager") if dynamo_is_loaded() else nullcontext():
        yield


def forget_compiled_code() -> None:
    if dynamo_is_loaded():
        torch._dynamo.reset_code_caches()


def has_triton() -> bool:
    from torch.utils import _triton

    return _triton.has_triton()


# Profilers


def profiler_is_running() -> bool:
    return torch._C._autograd._profiler_enabled()


def fast_record_function(name: str) -> Any:
    """As `torch.profiler.record_function`, but it is no op, so that dispatch modes do not see it."""
    return torch._C._profiler._RecordFunctionFast(name)


def start_legacy_profiler(config: Any) -> None:
    torch.autograd._enable_profiler_legacy(config)


def stop_legacy_profiler() -> list[list[Any]]:
    """Each thread's events."""
    return torch.autograd._disable_profiler_legacy()


# CUDA


def spin_gpu(cycles: int) -> None:
    """Queues a kernel that does nothing for so long."""
    torch.cuda._sleep(cycles)


def start_memory_history() -> None:
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)


def memory_history(device: torch.device) -> list[dict[str, Any]]:
    """What the caching allocator has been asked since the start."""
    return list(torch.cuda.memory._snapshot()["device_traces"][device.index])


def stop_memory_history() -> None:
    torch.cuda.memory._record_memory_history(None)


def on_gpu_trace(callbacks: dict[str, Callable[..., None]]) -> None:
    """Registers them for good, by kind, such as "event_record". torch offers no way to stop."""
    from torch.cuda import _gpu_trace

    torch.cuda.init()
    torch._C._activate_gpu_trace()
    for kind, callback in callbacks.items():
        getattr(_gpu_trace, f"register_callback_for_{kind}")(callback)
