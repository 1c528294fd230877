"""The residual stream. A branch is added only when the sum is read, so that one kernel can add it and normalise."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from jit_kernels import add_layer_norm
from workbench.measure.tensors import autocast_dtype_on


class Stream(NamedTuple):
    """Stands for `residual + scale * post_norm(x)`, a map of (batch, *size, channels). Only x is required."""

    x: Tensor
    residual: Tensor | None = None
    scale: Tensor | None = None
    """Stochastic depth's factor for each item of the batch."""
    post_norm: nn.LayerNorm | None = None

    def total(self) -> Tensor:
        if self.post_norm is not None:
            return self.cast(None)[1]
        if self.residual is None:
            return self.x
        return self.residual + self.x if self.scale is None else torch.addcmul(self.residual, self.x, self.scale)

    def cast(self, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
        """The sum in `dtype`, or in its own if that is None; and the sum."""
        x, residual, scale, norm = self
        if norm is None:
            x = self.total()
            return x if dtype is None else x.to(dtype), x
        assert residual is not None
        # In the library's code, the fp32 output of a norm under autocast widens the stream.
        if (wide := torch.promote_types(residual.dtype, norm_dtype(x))) != residual.dtype:
            residual = residual.to(wide)
        y, total = add_layer_norm(
            x, residual, norm.weight, norm.bias, norm.eps, scale=scale, dtype=dtype or wide, post_norm=True
        )
        assert total is not None
        return y, total

    def normalized(self, norm: nn.LayerNorm, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
        """`norm` of the sum, in `dtype`; and the sum."""
        y, total = self._add_layer_norm(norm, dtype, merge_patches=False)
        assert total is not None
        return y, total

    def merged(self, norm: nn.LayerNorm, dtype: torch.dtype | None) -> Tensor:
        """`norm` of each 2×2 patch of the sum, in `dtype`."""
        return self._add_layer_norm(norm, dtype, merge_patches=True)[0]

    def _add_layer_norm(
        self, norm: nn.LayerNorm, dtype: torch.dtype | None, *, merge_patches: bool
    ) -> tuple[Tensor, Tensor | None]:
        x, residual, scale, _ = self if self.post_norm is None else Stream(self.total())
        return add_layer_norm(
            x, residual, norm.weight, norm.bias, norm.eps, scale=scale, dtype=dtype, merge_patches=merge_patches
        )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What a Linear layer would cast x to, if anything."""
    return None if x.dtype == torch.float64 else autocast_dtype_on("cuda" if x.is_cuda else x.device.type)


def norm_dtype(x: Tensor) -> torch.dtype:
    """Of torch's LayerNorm of x, which autocast runs in fp32 on every device but the CPU."""
    return x.dtype if x.is_cpu or autocast_dtype(x) is None else torch.float32
