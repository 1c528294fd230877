"""The memory that an op takes on an NVIDIA card while it runs, beside its results."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from workbench.attention.call import describe
from workbench.attention.tiling import tiling_for

CUBLAS_BYTES = 33 * 2**20
"""cuBLAS's workspace on Hopper, and cuBLASLt's. A process's first matmul allocates them, for good."""


def workspace_of(name: str, args: Sequence[Any], results: Sequence[Tensor]) -> list[int]:
    """The size of each request that the op `name` makes and frees again."""
    rule = _RULES.get(name)
    return [size for size in rule(args, results) if size] if rule else []


def _copies(*tensors: Tensor) -> list[int]:
    return [tensor.nbytes for tensor in tensors if not tensor.is_contiguous()]


def _convolution(x: Tensor, weight: Tensor, y: Tensor, groups: int) -> list[int]:
    """cuDNN's tensor-core kernels are channels-last, so it converts all three tensors of a channels-first layer."""
    if x.stride(1) == 1 or groups == x.shape[1] > 1:  # torch has a depthwise kernel of its own
        return []
    return [*_copies(x), x.nbytes + weight.nbytes + y.nbytes]


def _matmul(*matrices: Tensor) -> list[int]:
    """cuBLAS takes a matrix by rows or by columns. Any other is copied."""
    return [x.nbytes for x in matrices if 1 not in x.stride()[-2:] or (0 in x.stride()[-2:] and 1 not in x.shape[-2:])]


def _row_statistics(query: Tensor) -> int:
    return 4 * query.numel() // query.shape[-1]


def _fused_attention(args: Sequence[Any], _: Sequence[Tensor]) -> list[int]:
    """A boolean mask is converted to the scores' dtype."""
    query, mask = args[0], args[3]
    return [_row_statistics(query), 0 if mask is None or mask.is_floating_point() else mask.numel() * query.itemsize]


def _fused_attention_backward(args: Sequence[Any], results: Sequence[Tensor]) -> list[int]:
    """The query's gradient is summed in fp32. A mask's is computed for every score, and then reduced."""
    dout, _, query, key, *_ = args
    scores = query.numel() // query.shape[-1] * key.shape[-2]
    mask_gradient = scores * query.itemsize if len(results) > 3 and results[3].numel() < scores else 0
    return [*_copies(dout.transpose(1, 2)), _row_statistics(query), 4 * query.numel(), mask_gradient]


def _tiled_attention(args: Sequence[Any]) -> list[int]:
    query, key, value, mask, _, dropout, diagonal, _, grouped, dtype, budget, training, mask_learns, *_ = args
    call = describe(query, key, value, mask, dropout, diagonal, grouped, dtype)
    return [tiling_for(call, budget, training, mask_learns).peak_bytes]


_RULES: dict[str, Callable[[Sequence[Any], Sequence[Tensor]], list[int]]] = {
    "aten::convolution": lambda args, results: _convolution(args[0], args[1], results[0], args[8]),
    "aten::convolution_backward": lambda args, _: _convolution(args[1], args[2], args[0], args[9]),
    **dict.fromkeys(("aten::mm", "aten::bmm"), lambda args, _: _matmul(*args[:2])),
    **dict.fromkeys(("aten::addmm", "aten::_addmm_activation", "aten::baddbmm"), lambda args, _: _matmul(*args[1:3])),
    **dict.fromkeys(
        ("aten::native_layer_norm", "workbench::fused_rms_norm", "aten::_softmax", "aten::_log_softmax"),
        lambda args, _: _copies(args[0]),
    ),
    **dict.fromkeys(
        ("aten::native_layer_norm_backward", "workbench::fused_rms_norm_backward"), lambda args, _: _copies(*args[:2])
    ),
    "aten::_softmax_backward_data": lambda args, _: [args[0].nbytes],  # the gradient times the output
    "aten::_safe_softmax": lambda args, _: [args[0].numel()],  # a flag for each score that is −∞
    "workbench::fused_attention": _fused_attention,
    "workbench::fused_attention_backward": _fused_attention_backward,
    "workbench::attend": lambda args, _: _tiled_attention(args),
    "workbench::attend_backward": lambda args, _: _tiled_attention(args[4:]),
}
