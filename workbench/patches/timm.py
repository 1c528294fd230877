"""timm's Swins. They roll and then pad, and all three keep window attention in a method of its own."""

from timm.models import swin_transformer, swin_transformer_v2, swin_transformer_v2_cr
from torch import Tensor

from workbench.patches.swap import Swap
from workbench.patches.windows import padded, to_map, to_tokens

__all__: list[str] = []


def _attend(block: swin_transformer.SwinTransformerBlock, x: Tensor) -> Tensor:
    size, window, shift = x.shape[1:3], block.window_size, block.shift_size
    if getattr(block, "dynamic_mask", False):
        # timm reads only the dtype, the device and the padded size from this, so it needs no elements.
        mask = block.get_attn_mask(x.new_empty(0, *padded(size, window), 0))
    else:
        mask = block.attn_mask
    tokens = block.attn(to_tokens(x, window, shift, pad_first=False), mask=mask)
    return to_map(tokens, size, window, shift, pad_first=False)


class SwinTransformerBlock(swin_transformer.SwinTransformerBlock):
    def _attn(self, x: Tensor) -> Tensor:
        return _attend(self, x)


class SwinTransformerV2Block(swin_transformer_v2.SwinTransformerV2Block):
    def _attn(self, x: Tensor) -> Tensor:
        return _attend(self, x)


class SwinTransformerV2CrBlock(swin_transformer_v2_cr.SwinTransformerV2CrBlock):
    def _shifted_window_attn(self, x: Tensor) -> Tensor:
        return _attend(self, x)


_WINDOWING = ("window_partition", "window_reverse")

SWAPS = (
    Swap(SwinTransformerBlock, ("_attn", *_WINDOWING), known={"b9467ae876af"}),
    Swap(SwinTransformerV2Block, ("_attn", *_WINDOWING), known={"be0bc22a22c0"}),
    Swap(SwinTransformerV2CrBlock, ("_shifted_window_attn", *_WINDOWING), known={"7a6167b5a33d"}),
)
