"""The arguments that each pipeline passes to its denoiser and its text encoders, as meta tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Arguments = dict[str, Any]


class Latents(NamedTuple):
    frames: int
    height: int
    width: int

    @property
    def patches(self) -> int:
        """Of 2×2 latent pixels."""
        return (self.height // 2) * (self.width // 2)


@dataclass(frozen=True)
class Denoiser:
    arguments: Callable[[Any, Latents, int], Arguments]
    """From the model's config, the latents' size and the prompt's tokens."""
    prompt_tokens: int = 512
    frames: int = 1
    """The pipeline's default."""
    patch: int = 2
    """The latents' sides are multiples of this."""
    guidance: str = "Classifier-free guidance takes two such calls a step."
    frame_rate: Callable[[Any], int] = lambda _: 24
    """Of a video, from the model's config."""


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _step(latents: Tensor, *prompt_shape: int, **rest: Any) -> Arguments:
    prompt, timestep = _random(len(latents), *prompt_shape), _random(len(latents))
    return {"hidden_states": latents, "encoder_hidden_states": prompt, "timestep": timestep} | rest


def _flux(config: Any, size: Latents, tokens: int) -> Arguments:
    axes, pooled = len(config.axes_dims_rope), config.get("pooled_projection_dim")
    rest = {"img_ids": _random(size.patches, axes), "txt_ids": _random(tokens, axes)}
    rest |= {"guidance": _random(1)} if config.guidance_embeds else {}
    rest |= {"pooled_projections": _random(1, pooled)} if pooled else {}
    return _step(_random(1, size.patches, config.in_channels), tokens, config.joint_attention_dim, **rest)


def _qwen(config: Any, size: Latents, tokens: int) -> Arguments:
    shapes = [[(1, size.height // 2, size.width // 2)]]
    return _step(_random(1, size.patches, config.in_channels), tokens, config.joint_attention_dim, img_shapes=shapes)


def _z_image(config: Any, size: Latents, tokens: int) -> Arguments:
    return {
        "x": [_random(config.in_channels, *size)],
        "t": _random(1),
        "cap_feats": [_random(tokens, config.cap_feat_dim)],
    }


def _krea2(config: Any, size: Latents, tokens: int) -> Arguments:
    prompt, positions = (tokens, config.num_text_layers, config.text_hidden_dim), _random(tokens + size.patches, 3)
    return _step(_random(1, size.patches, config.in_channels), *prompt, position_ids=positions)


def _sd3(config: Any, size: Latents, tokens: int) -> Arguments:
    latents, pooled = _random(2, config.in_channels, *size[1:]), _random(2, config.pooled_projection_dim)
    return _step(latents, tokens, config.joint_attention_dim, pooled_projections=pooled)


def _is_wan_5b(config: Any) -> bool:
    return bool(config.in_channels == 48)


def _wan(config: Any, size: Latents, tokens: int) -> Arguments:
    image = {"encoder_hidden_states_image": _random(1, 257, config.image_dim)} if config.image_dim else {}
    arguments = _step(_random(1, config.in_channels, *size), tokens, config.text_dim, **image)
    if _is_wan_5b(config):  # it has a timestep for each token
        arguments["timestep"] = _random(1, size.frames * size.patches)
    return arguments


def _ltx(config: Any, size: Latents, tokens: int) -> Arguments:
    latents = _random(2, size.frames * size.height * size.width, config.in_channels)
    shape = {"num_frames": size.frames, "height": size.height, "width": size.width}
    return _step(latents, tokens, config.caption_channels, encoder_attention_mask=_random(2, tokens), **shape)


def _unet(config: Any, size: Latents, tokens: int) -> Arguments:
    arguments = _step(_random(2, config.in_channels, *size[1:]), tokens, config.cross_attention_dim)
    if config.addition_embed_type == "text_time":
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        arguments["added_cond_kwargs"] = {"text_embeds": _random(2, pooled), "time_ids": _random(2, 6)}
    return {"sample": arguments.pop("hidden_states"), **arguments}


_IN_BATCH = "Its batch of two includes classifier-free guidance."
DENOISERS = {
    "FluxTransformer2DModel": Denoiser(_flux, guidance="A step is one call, unless you set true_cfg_scale."),
    "Flux2Transformer2DModel": Denoiser(_flux, guidance="A step is one call if guidance is distilled, else two."),
    "QwenImageTransformer2DModel": Denoiser(_qwen),
    "ZImageTransformer2DModel": Denoiser(_z_image, 128, guidance="Classifier-free guidance would double its batch."),
    "Krea2Transformer2DModel": Denoiser(_krea2),
    "SD3Transformer2DModel": Denoiser(_sd3, 333, guidance=_IN_BATCH),
    "UNet2DConditionModel": Denoiser(_unet, 77, patch=1, guidance=_IN_BATCH),
    "WanTransformer3DModel": Denoiser(_wan, frames=81, frame_rate=lambda config: 24 if _is_wan_5b(config) else 16),
    "LTXVideoTransformer3DModel": Denoiser(_ltx, 128, frames=161, patch=1, guidance=_IN_BATCH),
}


def prompt_arguments(text_encoder: Any, tokens: int) -> Arguments:
    """A padded prompt. Pipelines ask for every layer's output, since many use an earlier one than the last."""
    tokens = min(tokens, getattr(text_encoder.config, "max_position_embeddings", tokens))
    mask = (torch.arange(tokens) < max(1, tokens // 2))[None].long()
    return {"input_ids": mask.clone(), "attention_mask": mask, "output_hidden_states": True}
