"""diffusers' VAEs. Their `decode` and `encode` stay, with the offload hook. What those call is replaced."""

from typing import Any

import torch
from diffusers.models import autoencoders
from diffusers.models.autoencoders.vae import DecoderOutput
from torch import Tensor

from workbench.errors import InputError
from workbench.patches.swap import Swap
from workbench.vae.coding import transform
from workbench.vae.reading import steps_of
from workbench.vae.weights import refuse_unreadable

__all__: list[str] = []


def _obstacle(vae: Any, ways: tuple[bool, ...] = (False, True)) -> str | None:
    try:
        for encode in ways:
            steps_of(vae, encode=encode)
        refuse_unreadable(vae)
    except InputError as error:
        return str(error)
    return None


def _takes(vae: Any, given: Tensor, *, encode: bool) -> bool:
    """Gradients, videos, autocast and torch.compile are for diffusers' own code."""
    learning = given.requires_grad or any(weight.requires_grad for weight in vae.parameters())
    if (
        torch.compiler.is_compiling()
        or (learning and torch.is_grad_enabled())
        or (given.ndim == 5 and given.shape[2] > 1)
    ):
        return False
    return not torch.is_autocast_enabled(given.device.type) and _obstacle(vae, (encode,)) is None


def _stock(vae: Any) -> Any:
    return next(swap.stock for swap in SWAPS if isinstance(vae, swap.stock))


def _decode(vae: Any, z: Tensor, return_dict: bool = True) -> Any:
    if not _takes(vae, z, encode=False):
        return _stock(vae)._decode(vae, z, return_dict)
    sample = transform(vae, z, None, encode=False, upcast=False)  # a pipeline that wants float32 has seen to it
    return DecoderOutput(sample=sample) if return_dict else (sample,)


def _encode(vae: Any, x: Tensor) -> Any:
    if not _takes(vae, x, encode=True):
        return _stock(vae)._encode(vae, x)
    return transform(vae, x, None, encode=True, upcast=False)


class AutoencoderKL(autoencoders.AutoencoderKL):
    _decode, _encode = _decode, _encode


class AutoencoderKLFlux2(autoencoders.AutoencoderKLFlux2):
    _decode, _encode = _decode, _encode


class AutoencoderKLQwenImage(autoencoders.AutoencoderKLQwenImage):
    _decode, _encode = _decode, _encode


class AutoencoderKLWan(autoencoders.AutoencoderKLWan):
    _decode, _encode = _decode, _encode


_IMAGE = ("_decode", "_encode", "Decoder.forward", "Encoder.forward")
_LAYERS = ("Decoder3d", "Encoder3d", "ResidualBlock", "AttentionBlock", "Resample", "RMS_norm", "CausalConv3d")


def _video(prefix: str) -> tuple[str, ...]:
    return "_decode", "_encode", *(f"{prefix}{layer}.forward" for layer in _LAYERS)


SWAPS = (
    Swap(AutoencoderKL, _IMAGE, known={"f7f10ba2184c"}, unfit=_obstacle),
    Swap(AutoencoderKLFlux2, _IMAGE, known={"f7f10ba2184c"}, unfit=_obstacle),
    Swap(AutoencoderKLQwenImage, _video("QwenImage"), known={"a382585033be"}, unfit=_obstacle),
    Swap(AutoencoderKLWan, _video("Wan"), known={"362eeee4cbbc"}, unfit=_obstacle),
)
