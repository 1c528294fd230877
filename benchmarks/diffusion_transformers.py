"""One step of whole diffusion transformers with random weights: eager, torch.compile and `wb.patch`, interleaved.

Give the names of cases to run only those. They need a card of 80 GiB. `--tiny` tries this script on any machine.
"""

import copy
import gc
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch
from peft import LoraConfig
from torch import Tensor, nn, rand, randn

import workbench as wb
from workbench.measure import default_device
from workbench.measure.timings import MIN_ROUNDS
from workbench.patches.diffusers import tiny_models
from workbench.patches.diffusers.tiny_models import Example, run
from workbench.suites.peers import can_compile

RELATIVE_ERROR = 2**-3  # against eager, at full depth; the error against fp32 is printed too
FULL_PRECISION = ("timestep", "t", "guidance", "img_ids", "txt_ids", "position_ids")


def step(image: Tensor, text: Tensor, **rest: Any) -> dict[str, Any]:
    return {"hidden_states": image, "encoder_hidden_states": text, "timestep": rand(len(image))} | rest


def ids(axes: int) -> dict[str, Tensor]:
    return {"img_ids": 64 * rand(4096, axes), "txt_ids": torch.zeros(512, axes)}


def flux() -> Example:
    inputs = step(randn(1, 4096, 64), randn(1, 512, 4096), pooled_projections=randn(1, 768), **ids(3))
    return diffusers.FluxTransformer2DModel, inputs


def flux2() -> Example:
    sizes = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}
    inputs = step(randn(1, 4096, 128), randn(1, 512, 7680), guidance=rand(1), **ids(4))
    return partial(diffusers.Flux2Transformer2DModel, **sizes), inputs


def qwen() -> Example:
    inputs = step(randn(1, 4096, 64), randn(1, 512, 3584), img_shapes=[[(1, 64, 64)]])
    return diffusers.QwenImageTransformer2DModel, inputs


def z_image() -> Example:
    inputs = {"x": [randn(16, 1, 128, 128)], "t": rand(1), "cap_feats": [randn(128, 2560)]}
    return diffusers.ZImageTransformer2DModel, inputs


def krea2() -> Example:
    inputs = step(randn(1, 4096, 64), randn(1, 512, 12, 2560), position_ids=64 * rand(4608, 3))
    return diffusers.Krea2Transformer2DModel, inputs


def sd3() -> Example:
    sizes = {"num_layers": 38, "num_attention_heads": 38, "caption_projection_dim": 2432, "qk_norm": "rms_norm"}
    inputs = step(randn(2, 16, 128, 128), randn(2, 333, 4096), pooled_projections=randn(2, 2048))
    return partial(diffusers.SD3Transformer2DModel, **sizes), inputs


def wan() -> Example:
    model = partial(diffusers.WanTransformer3DModel, num_layers=30, num_attention_heads=12, ffn_dim=8960)
    return model, step(randn(1, 16, 21, 60, 104), randn(1, 512, 4096))


CASES: dict[str, Callable[[], Example]] = {f.__name__: f for f in (flux, qwen, z_image, krea2, flux2, sd3, wan)}


def build(name: str, tiny: bool) -> Example:
    """The model in bf16, and its inputs. It is made in bf16, since the largest would not fit in fp32."""
    with default_device():
        if tiny:
            model, inputs = tiny_models.example(name)
        else:
            make, inputs = CASES[name]()
            torch.set_default_dtype(torch.bfloat16)
            model = make()
            torch.set_default_dtype(torch.float32)
    for parameter_name, parameter in model.named_parameters():
        parameter.data = parameter.data.bfloat16()
        if parameter_name.endswith("pad_token"):  # these start empty
            nn.init.normal_(parameter)
    # Some models round 1000 times these to bf16, which would swamp the error against fp32. 500 is exact.
    inputs |= {key: torch.full_like(inputs[key], 0.5) for key in ("timestep", "t", "guidance") if key in inputs}
    return model.eval().requires_grad_(False), cast(inputs, torch.bfloat16)


def cast(inputs: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(convert, value))
        return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    return {name: value if name in FULL_PRECISION else convert(value) for name, value in inputs.items()}


def with_the_same_weights(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def candidates(stock: nn.Module) -> dict[str, nn.Module]:
    models = {"eager": stock}
    if can_compile():
        models["torch.compile"] = with_the_same_weights(stock)
        for name, blocks in models["torch.compile"].named_children():
            if isinstance(blocks, nn.ModuleList) and name.endswith(("blocks", "layers", "refiner")):
                for block in blocks:
                    block.compile(dynamic=False)
    if left_alone := wb.patch(patched := with_the_same_weights(stock)).left_alone:
        sys.exit(f"Left alone: {left_alone}")
    return models | {"wb.patch": patched}


@torch.no_grad()
def in_float32(model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    """Each layer's weights are widened only while it runs."""
    model = with_the_same_weights(model)
    layers = [layer for layer in model.modules() if list(layer.parameters(recurse=False))]

    def convert(dtype: torch.dtype, layer: nn.Module, *_: object) -> None:
        for name, parameter in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, nn.Parameter(parameter.to(dtype), requires_grad=False))

    for layer in layers:
        if isinstance(layer, nn.Linear) and layer.weight.numel() > 2**23:
            layer.forward = partial(widened_linear, layer)
        else:
            convert(torch.float32, layer)
    return run(model, cast(inputs, torch.float32))


def widened_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return nn.functional.linear(x.float(), layer.weight.float(), None if layer.bias is None else layer.bias.float())


def train(model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    output = run(model, inputs)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    torch.autograd.grad(output.float().square().mean(), trained, allow_unused=True)
    return output.detach()


def peak_bytes(call: Callable[[], Tensor]) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def measure(case: str, tiny: bool) -> None:
    name, _, variant = case.partition("+")
    (stock, inputs), lora = build(name, tiny), variant == "lora"
    if variant == "mask":  # as Krea-2's pipeline passes, here for a prompt that fills a quarter of its tokens
        prompt = inputs["encoder_hidden_states"]
        positions = torch.arange(prompt.shape[1], device=prompt.device).expand(len(prompt), -1)
        inputs["encoder_attention_mask"] = positions < prompt.shape[1] / 4
    exact = in_float32(stock, inputs)
    if lora:
        stock.add_adapter(LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_qkv_mlp_proj"]))
    time = "t" if "t" in inputs else "timestep"

    def one_step(model: nn.Module, timestep: Tensor = inputs[time]) -> Tensor:
        return (train if lora else run)(model, inputs | {time: timestep})

    calls = {key: partial(one_step, model) for key, model in candidates(stock).items()}
    options = {"ulps": float("inf"), "relative": RELATIVE_ERROR, "ceiling": False, "title": f"{case}, bf16"}
    options |= {"rounds": MIN_ROUNDS} if name == "wan" else {}  # its steps are long
    print(result := wb.bench(calls, partial(torch.rand_like, inputs[time]), **options))
    for key, call in calls.items():
        peak = f", peak {peak_bytes(call) / 2**30:.2f} GiB above the weights" if torch.cuda.is_available() else ""
        print(f"{key}: relative error against fp32 {(call() - exact).norm() / exact.norm():.4f}{peak}")
    rows = wb.traffic.profile(calls["eager"]).rows
    is_math = [any(word in row.name for word in ("mm", "attention")) for row in rows]
    math_us = sum(row.time_us or 0 for row, counts in zip(rows, is_math, strict=True) if counts)
    shares = ", ".join(f"{math_us / result[key].time.median:.0%} of {key}" for key in calls)
    print(f"eager's matrix products and attention alone: {math_us / 1000:.1f} ms, which is {shares}\n", flush=True)


if __name__ == "__main__":
    every_case, chosen = [*CASES, "krea2+mask", "flux2+lora"], [word for word in sys.argv[1:] if word != "--tiny"]
    if unknown := set(chosen) - set(every_case):
        sys.exit(f"There is no case {min(unknown)!r}; choose from: {', '.join(every_case)}.")
    for case in chosen or every_case:
        measure(case, "--tiny" in sys.argv)
        torch.compiler.reset()
        gc.collect()  # reference cycles hold the weights, and the largest models do not fit side by side
