"""Image VAEs in the LDM layout, with classes of their own, as an application has."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import workbench as wb
from workbench.errors import InputError

from .tiny_vaes import min_budget


class Conv(nn.Conv2d):
    """ComfyUI subclasses torch's layers."""


def module(**children):
    holder = nn.Module()
    for name, child in children.items():
        setattr(holder, name, nn.ModuleList(child) if isinstance(child, list) else child)
    return holder


def norm(channels):
    return nn.GroupNorm(4, channels, eps=1e-6)


def block(inputs, outputs):
    shortcut = {"nin_shortcut": Conv(inputs, outputs, 1)} if inputs != outputs else {}
    convolutions = {"conv1": Conv(inputs, outputs, 3, padding=1), "conv2": Conv(outputs, outputs, 3, padding=1)}
    return module(norm1=norm(inputs), norm2=norm(outputs), **convolutions, **shortcut)


def attention(channels):
    return module(norm=norm(channels), **{name: Conv(channels, channels, 1) for name in ("q", "k", "v", "proj_out")})


class Half(nn.Module):
    act = staticmethod(functional.silu)

    def __init__(self, inputs, first, last, outputs):
        super().__init__()
        self.conv_in, self.conv_out = Conv(inputs, first, 3, padding=1), Conv(last, outputs, 3, padding=1)
        self.mid = module(block_1=block(16, 16), attn_1=attention(16), block_2=block(16, 16))
        self.norm_out = norm(last)

    def run_block(self, layers, x, attn=None):
        y = layers.conv2(self.act(layers.norm2(layers.conv1(self.act(layers.norm1(x))))))
        x = y + (layers.nin_shortcut(x) if hasattr(layers, "nin_shortcut") else x)
        if attn is None:
            return x
        q, k, v = (layer(attn.norm(x)).flatten(2).mT for layer in (attn.q, attn.k, attn.v))
        return x + attn.proj_out(functional.scaled_dot_product_attention(q, k, v).mT.reshape(x.shape))

    def run_level(self, level, x):
        for index, layers in enumerate(level.block):
            x = self.run_block(layers, x, level.attn[index] if level.attn else None)
        return x

    def run_middle(self, x):
        return self.run_block(self.mid.block_2, self.run_block(self.mid.block_1, x, self.mid.attn_1))


class Decoder(Half):
    def __init__(self):
        super().__init__(4, 16, 8, 3)
        coarse = module(block=[block(16, 16)], attn=[attention(16)], upsample=module(conv=Conv(16, 16, 3, padding=1)))
        self.up = nn.ModuleList([module(block=[block(16, 8), block(8, 8)], attn=[]), coarse])

    def forward(self, z):
        x = self.run_level(self.up[1], self.run_middle(self.conv_in(z)))
        x = self.run_level(self.up[0], self.up[1].upsample.conv(functional.interpolate(x, scale_factor=2)))
        return self.conv_out(self.act(self.norm_out(x)))


class Encoder(Half):
    def __init__(self):
        super().__init__(3, 8, 16, 8)
        fine = module(block=[block(8, 8)], attn=[], downsample=module(conv=Conv(8, 8, 3, 2)))
        self.down = nn.ModuleList([fine, module(block=[block(8, 16)], attn=[])])

    def forward(self, x):
        x = self.down[0].downsample.conv(functional.pad(self.run_level(self.down[0], self.conv_in(x)), (0, 1, 0, 1)))
        return self.conv_out(self.act(self.norm_out(self.run_middle(self.run_level(self.down[1], x)))))


class AutoencoderKL(nn.Module):
    """As Stable Diffusion's, and with the name of diffusers' class."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Encoder(), Decoder()
        self.quant_conv, self.post_quant_conv = Conv(8, 8, 1), Conv(4, 4, 1)

    def decode(self, z):
        return self.decoder(self.post_quant_conv(z))

    def mean(self, x):
        return self.quant_conv(self.encoder(x))[:, :4]


class AutoEncoder(nn.Module):
    """As FLUX's, which scales its own latents."""

    scale_factor, shift_factor = 0.36, 0.12

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Encoder(), Decoder()

    def decode(self, z):
        return self.decoder(z / self.scale_factor + self.shift_factor)

    def mean(self, x):
        return (self.encoder(x)[:, :4] - self.shift_factor) * self.scale_factor


class LeavesScalingToItsCaller(AutoencoderKL):
    scale_factor, shift_factor = 0.36, 0.12


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("cls", [AutoencoderKL, AutoEncoder, LeavesScalingToItsCaller])
def test_it_gives_what_the_vaes_own_code_does(cls, device):
    vae, randn = cls().to(device, torch.float64), partial(torch.randn, dtype=torch.float64, device=device)
    z, image = randn(2, 4, 20, 3), randn(2, 3, 41, 6)
    for budget in (None, min_budget(wb.vae.decode, vae, z)):
        torch.testing.assert_close(wb.vae.decode(vae, z, budget=budget), vae.decode(z), rtol=0, atol=1e-9)
    torch.testing.assert_close(wb.vae.encode(vae, image).mode(), vae.mean(image), rtol=0, atol=1e-9)


def test_scaled_latents_have_a_scaled_spread():
    vae, image = AutoEncoder(), torch.randn(1, 3, 8, 8)
    torch.testing.assert_close(wb.vae.encode(vae, image).std, 0.36 * wb.vae.encode(vae.encoder, image).std)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_decoder_alone_is_proven_once_and_leaves_the_seed_alone(dtype, device, monkeypatch):
    decoder, z, calls = Decoder().to(device, dtype), torch.randn(1, 4, 5, 5).to(device, dtype), []
    expected, forward, state = decoder(z), Decoder.forward, torch.get_rng_state()
    monkeypatch.setattr(Decoder, "forward", lambda self, z: calls.append(z.shape) or forward(self, z))
    for _ in range(2):
        torch.testing.assert_close(wb.vae.decode(decoder, z), expected, rtol=0, atol=0.05)
    assert calls == [(1, 4, 4, 6)]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda vae: setattr(vae.decoder, "act", functional.gelu), "its own code differs by"),
        (lambda vae: setattr(vae, "decode", lambda z: 2 * vae.decoder(z)), "differs by .* pass that alone"),
        (lambda vae: setattr(vae, "decode", lambda z: vae.decoder(torch.pixel_shuffle(z, 2))), "its own code fails"),
        (lambda vae: setattr(vae, "decode", lambda z: {"sample": z}), r"returns no tensor of shape \(1, 3, 8, 12\)"),
        (lambda vae: delattr(vae.decoder.up[1].upsample, "conv"), "has no decoder.up.1.upsample.conv"),
        (lambda vae: setattr(vae.decoder, "norm_out", nn.BatchNorm2d(8)), "decoder.norm_out, a .*BatchNorm2d"),
        (lambda vae: setattr(vae.decoder, "conv_in", nn.Conv3d(4, 16, 3)), "it is no 2-D convolution"),
        (lambda vae: vae.decoder.conv_in.register_forward_hook(print), "decoder.conv_in has a hook"),
        (lambda vae: delattr(vae, "decoder"), "has no decoder in the LDM layout"),
    ],
)
def test_a_vae_that_only_looks_alike_is_refused(change, message):
    change(vae := AutoencoderKL())
    with pytest.raises(InputError, match=message):
        wb.vae.decode(vae, torch.randn(1, 4, 3, 3))


def test_comfyuis_wrapper_is_pointed_to_its_module():
    wrapper = type("VAE", (), {"first_stage_model": AutoencoderKL()})()
    with pytest.raises(InputError, match="Pass its first_stage_model"):
        wb.vae.decode(wrapper, torch.randn(1, 4, 3, 3))
