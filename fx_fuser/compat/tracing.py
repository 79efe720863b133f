"""What tracing reads besides the graph, and the guards that it leaves behind."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch._functorch import config as functorch_config
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.fx.experimental import _config as size_config
from torch.utils._device import DeviceContext

_LIBRARY_VARIABLES = ("CUDNN", "SDPA", "TF32", "BLAS")  # words in the names of those that steer the choice of a kernel
_TRACED_KEYS = ("Autograd", "Autocast", "Composite", "Functionalize", "ADInplaceOrView")


def global_settings() -> dict[str, Any]:
    """By name, each setting of torch that decides what a built-in op is traced as."""
    cuda, cudnn, matmul = torch.backends.cuda, torch.backends.cudnn, torch.backends.cuda.matmul
    attentions = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled, cuda.math_sdp_enabled
    einsum = torch.backends.opt_einsum
    return {
        "gradients": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        "autocast": [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")],
        "autocast's cache": torch.is_autocast_cache_enabled(),
        "default dtype": torch.get_default_dtype(),
        "default device": (torch.get_default_device(), torch.cuda.is_initialized() and torch.cuda.current_device()),
        "determinism": (torch.get_deterministic_debug_mode(), torch._C._get_deterministic_fill_uninitialized_memory()),
        "attention's kernels": [*(is_enabled() for is_enabled in attentions), torch._C._get_overrideable_sdp_enabled()],
        "attention's priority": [int(kernel) for kernel in torch._C._get_sdp_priority_order()],
        "attention's precision": cuda.fp16_bf16_reduction_math_sdp_allowed(),
        "attention's fast path": torch.backends.mha.get_fastpath_enabled(),
        "flash attention": torch.nn.attention.current_flash_attention_impl(),
        "convolution": (cudnn.enabled, cudnn.deterministic, cudnn.benchmark, torch.backends.mkldnn.enabled),
        "cuDNN": torch.cuda.is_initialized() and cudnn.version(),
        "matmul": (matmul.fp32_precision, str(cuda.preferred_linalg_library())),
        "einsum": (einsum.is_available(), einsum.enabled, einsum.strategy),
        "variables": {name: value for name, value in os.environ.items() if _steers_a_library(name)},
        "functorch": functorch_config.get_config_copy(),
        "sizes": size_config.get_config_copy(),  # type: ignore[attr-defined]
        "tag": torch.compiler.config.cache_key_tag,
    }


def foreign_influence() -> str | None:
    """What code from outside torch would take part in tracing any graph, if there is some."""
    if any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack()):
        return "a torch function mode is on"
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return "a dispatch mode or a function transform is on"
    if (context := TracingContext.try_get()) and context.fakify_first_call:
        return "it is one bucket of a distributed model"
    for kernel in torch.library._impls:
        namespace, _, key = kernel.split("/")
        if namespace == "aten" and (not key or key.startswith(_TRACED_KEYS)):
            return f"Python code overrides {kernel}"
    return None


def is_faked_plain_tensor(value: object) -> bool:
    return type(value) is FakeTensor


def value_range(symbol: Any, shape_env: Any) -> str:
    """The bounds that are known for a symbol."""
    return str(shape_env.var_to_range.get(symbol))


def guards_on(symbols: Iterable[Any], shape_env: Any) -> list[str]:
    """The conditions that tracing has so far relied on, of those that name one of the symbols."""
    wanted = set(symbols)
    conditions = [str(guard.expr) for guard in shape_env.guards if wanted & guard.expr.free_symbols]
    return conditions + [f"{symbol} = {value}" for symbol, value in shape_env.replacements.items() if symbol in wanted]


def count_size_guards() -> int:
    context = TracingContext.try_get()
    return (
        len(context.fake_mode.shape_env.guards) if context and context.fake_mode and context.fake_mode.shape_env else 0
    )


def count_overlap_guards() -> int:
    """AOTAutograd guards which inputs overlap when it traces a write, and not when it loads that from its cache."""
    context = TracingContext.try_get()
    return len(context.guards_context.aotautograd_guards) if context else 0


def has_checkpoint_policy(body: fx.GraphModule) -> bool:
    """Whether a function of the user's decides what this checkpointed region saves."""
    return body.meta.get("_checkpoint_context_fn") is not None


def is_for_dynamo(error: Exception) -> bool:
    """Whether Dynamo handles this exception of a backend's, by tracing again or by breaking the graph."""
    from torch._dynamo import exc

    return isinstance(error, (exc.RestartAnalysis, exc.SkipFrame, *exc.exceptions_allowed_to_be_fallback))


def _steers_a_library(variable: str) -> bool:
    return variable.startswith("TORCH_") and any(word in variable for word in _LIBRARY_VARIABLES)
