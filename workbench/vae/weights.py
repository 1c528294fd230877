"""Fetches a VAE's weights from wherever offloading keeps them, and converts them. The VAE is not modified."""

from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from workbench.errors import InputError
from workbench.vae.network import Layers, Network, layers_of, offload_group
from workbench.vae.steps import Convolution, Modulation, Norm


def onload(vae: Any, layers: Layers | None = None) -> torch.device:
    """Runs the VAE's offload hook as its own `decode` would, and returns the device that it computes on.

    The hook moves the VAE to that device, and offloads the model that ran before it.
    """
    if hook := getattr(vae, "_hf_hook", None):
        hook.pre_forward(vae)
    if (device := execution_device(vae, layers)).type == "meta":
        raise InputError("the VAE's weights are on the meta device, so it has none to compute with.")
    return device


def execution_device(vae: Any, layers: Layers | None = None) -> torch.device:
    """The device that the VAE computes on. Under offloading, its weights are elsewhere."""
    for layer in (layers_of(vae) if layers is None else layers).values():
        hook, group = vars(layer).get("_hf_hook"), offload_group(layer)
        if (device := group.onload_device if group else getattr(hook, "execution_device", None)) is not None:
            return torch.empty(0, device=device).device
    return torch.device(next(vae.parameters()).device)


def weight_dtype(network: Network) -> torch.dtype:
    dtype: torch.dtype = network.first_layer.weight.dtype
    return dtype


class WeightCache:
    """Weights on the given device and in the given dtype, kept until `clear`."""

    def __init__(self, network: Network, device: torch.device, dtype: torch.dtype) -> None:
        self._network, self._layers, self._device, self._dtype = network, network.layers, device, dtype
        self._converted: dict[str, tuple[Tensor, Tensor]] = {}
        self._modulations: dict[Modulation, tuple[Tensor, Tensor]] = {}

    def get(self, layer: str) -> tuple[Tensor, Tensor]:
        """The weight and the bias of a norm, a linear layer or a 1×1 convolution, whose weight is a matrix here."""
        if layer not in self._converted:
            weight, bias = self._weight_and_bias(layer)
            self._converted[layer] = weight.flatten(1) if weight.ndim > 2 else weight, bias
        return self._converted[layer]

    def filter(self, step: Convolution) -> tuple[Tensor, Tensor]:
        """The weight and the bias. The weight is channels-last, for `conv3d` or `conv2d`; or a matrix if 1×1."""
        if step.layer not in self._converted:
            weight = self._parameter(step.layer, "weight")
            if weight.ndim == 5 and step.time.size == 1:  # a first frame is preceded by zeros: the last tap counts
                weight = weight[:, :, -1]
            if step.transposed:
                weight = _after_upsampling(weight.to(self._device, self._dtype))
            elif step.time.stacked:
                weight = self._dense(weight.permute(0, 3, 4, 2, 1)).flatten(3).movedim(-1, 1)
            elif step.kernel_size == step.time.size == 1:
                weight = self._dense(weight.flatten(1))
            else:
                weight = self._dense(weight.movedim(1, -1)).movedim(-1, 1)
            self._converted[step.layer] = weight, self._dense(self._parameter(step.layer, "bias"))
        return self._converted[step.layer]

    def scale_and_shift(self, norm: Norm) -> tuple[Tensor | None, Tensor | None]:
        """What follows an RMS norm: Wan's gamma, LTX's modulation by the timestep, or nothing."""
        if norm.modulation:
            return self._modulations[norm.modulation]
        if not hasattr(self._layers[norm.layer], "gamma"):
            return None, None
        if norm.layer not in self._converted:
            self._converted[norm.layer] = (self._dense(self._parameter(norm.layer, "gamma").flatten()),) * 2
        return self._converted[norm.layer][0], None

    def set_timestep(self, timestep: Tensor) -> None:
        """Computes LTX's modulations for one clip. `timestep` has one element."""
        multiplier = self._parameter("decoder", "timestep_scale_multiplier")
        timestep, embeddings = timestep.to(self._device) * multiplier.to(self._device), dict[str, Tensor]()
        for step in self._network.steps:
            if isinstance(step, Convolution) and step.norm and (modulation := step.norm.modulation):
                embedder, table_layer, row = modulation
                if embedder not in embeddings:
                    embeddings[embedder] = self._embed(embedder, timestep)
                table = self._dense(self._parameter(table_layer, "scale_shift_table"))
                shift, scale = (embeddings[embedder].view_as(table) + table)[row : row + 2]
                self._modulations[modulation] = 1 + scale, shift.clone()

    def clear(self) -> None:
        self._converted.clear()

    def _embed(self, embedder: str, timestep: Tensor) -> Tensor:
        x, mlp = self._layers[embedder].time_proj(timestep).to(self._dtype), f"{embedder}.timestep_embedder"
        x = functional.silu(functional.linear(x, *self._weight_and_bias(f"{mlp}.linear_1")))
        return functional.linear(x, *self._weight_and_bias(f"{mlp}.linear_2"))

    def _weight_and_bias(self, layer: str) -> tuple[Tensor, Tensor]:
        return self._dense(self._parameter(layer, "weight")), self._dense(self._parameter(layer, "bias"))

    def _dense(self, tensor: Tensor) -> Tensor:
        """`to` makes one copy, in order; but none if the device and the dtype are right, whatever the order."""
        return tensor.to(self._device, self._dtype, memory_format=torch.contiguous_format).contiguous()

    def _parameter(self, layer: str, name: str) -> Tensor:
        module = self._layers[layer]
        tensor: Tensor = getattr(module, name)
        if tensor.is_meta and hasattr(module, "_hf_hook"):  # accelerate's sequential offload
            tensor = module._hf_hook.weights_map[name]
        return tensor.detach()


def _after_upsampling(weight: Tensor) -> Tensor:
    """The transposed 4×4 filter that equals nearest upsampling by two, and then this 3×3 one.

    An upsampled pixel is two rows tall, so from each of four output rows, one or two of the filter's rows fall on it.
    """
    taps = slice(2, 3), slice(1, 3), slice(0, 2), slice(0, 1)
    out_channels, in_channels = weight.shape[:2]
    summed = weight.new_empty(in_channels, 4, 4, out_channels)
    for (row, rows), (column, columns) in product(enumerate(taps), repeat=2):
        summed[:, row, column] = weight[:, :, rows, columns].sum((2, 3)).T
    return summed.movedim(-1, 1)
