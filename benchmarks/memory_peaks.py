"""`wb.memory.profile` on meta tensors, against the peaks of the same calls on this card. Nothing is fitted to them.

With no GPU, it compares with the peaks recorded below. It exits with 1 if an error is over 5%, or over 10% for
`expected`.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torch import nn

import workbench as wb
from workbench._util.tables import Table
from workbench.memory.planning.pipeline import PipelinePlanner
from workbench.studies.fit.steps import random_inputs, real_copy

Case = tuple[nn.Module, dict[str, Any], Callable[..., Any]]

LIMITS = 0.05, 0.1
RECORDED = {  # `allocated` and `expected` in bytes, by `measure` on an H100 on 2026-12-31: torch 2.11, diffusers 0.44
    "wan-14b, stock, 8 blocks, 1280×720×81": (8_559_728_640, 12_375_293_952),
    "Swin-T training step, 16×512×1024": (12_438_550_016, 13_564_379_136),
    "the same, fused": (8_848_658_944, 9_758_048_256),
    "flux, 1024×1024": (381_734_912, 799_014_912),
    "flux, 1536×1024": (550_567_936, 1_147_142_144),
    "flux2, 2048×2048": (1_824_096_768, 2_847_932_416),
    "qwen-image, 1328×1328": (423_238_144, 597_688_320),
    "z-image, 1024×1024": (436_783_616, 775_946_240),
    "krea-2, 1024×1024": (638_939_136, 1_075_838_976),
    "sd3, 1024×1024": (365_218_304, 499_122_176),
    "wan, 832×480×81": (1_025_281_024, 1_298_137_088),
    "sdxl, 1024×1024": (341_847_552, 595_591_168),
    "sdxl, 1536×1536": (762_613_760, 1_176_502_272),
    "Llama's prefill of 2048 tokens": (257_473_536, 450_887_680),
    "Llama's prefill of 16384 tokens": (2_030_174_208, 3_607_101_440),
}


@torch.no_grad()
def infer(model: nn.Module, inputs: dict[str, Any]) -> None:
    model(**inputs)


def train(model: nn.Module, inputs: dict[str, Any]) -> None:
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(**inputs).float().square().mean()
    loss.backward()
    model.zero_grad()


def denoiser(name: str, width: int, height: int, frames: int = 1, *, stock_blocks: int = 0) -> Case:
    planner = PipelinePlanner(name)
    model = planner.models[planner.denoisers[0]]
    if stock_blocks:
        wb.patch(model).undo()
        model.blocks = model.blocks[:stock_blocks]
    return model, planner.arguments(planner.denoisers[0], width, height, frames), infer


def swin(*, fuse: bool) -> Case:
    with torch.device("meta"):
        model = timm.create_model("swin_tiny_patch4_window7_224", img_size=(512, 1024))
        wb.patch(model, fuse=True) if fuse else None
        return model, {"x": torch.empty(16, 3, 512, 1024)}, train


def llama(tokens: int) -> Case:
    with torch.device("meta"):
        config = transformers.LlamaConfig(num_hidden_layers=8, num_key_value_heads=8)
        model = transformers.LlamaForCausalLM(config).bfloat16().eval()
        return model, {"inputs_embeds": torch.empty(1, tokens, 4096, dtype=torch.bfloat16)}, infer


def cases() -> Iterator[tuple[str, Callable[[], Case]]]:
    yield "wan-14b, stock, 8 blocks, 1280×720×81", partial(denoiser, "wan-14b", 1280, 720, 81, stock_blocks=8)
    yield "Swin-T training step, 16×512×1024", partial(swin, fuse=False)
    yield "the same, fused", partial(swin, fuse=True)
    for name, *size in (
        *(("flux", 1024, 1024), ("flux", 1536, 1024), ("flux2", 2048, 2048), ("qwen-image", 1328, 1328)),
        *(("z-image", 1024, 1024), ("krea-2", 1024, 1024), ("sd3", 1024, 1024), ("wan", 832, 480, 81)),
        *(("sdxl", 1024, 1024), ("sdxl", 1536, 1536)),
    ):
        yield f"{name}, {'×'.join(map(str, size))}", partial(denoiser, name, *size)
    yield from ((f"Llama's prefill of {tokens} tokens", partial(llama, tokens)) for tokens in (2048, 16384))


def measure(meta_model: nn.Module, meta_inputs: dict[str, Any], run: Callable[..., Any]) -> tuple[int, int]:
    model, inputs = real_copy(meta_model, "cuda"), random_inputs(meta_inputs)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.zero_()  # some buffers are indices
    run(model, inputs)
    gc.collect(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    run(model, inputs)  # with no tracer
    return torch.cuda.max_memory_allocated() - allocated, torch.cuda.max_memory_reserved() - reserved


if __name__ == "__main__":
    rows, passed, has_gpu = [], True, torch.cuda.is_available()
    for title, make in cases():
        model, inputs, run = make()
        measured = measure(model, inputs, run) if has_gpu else RECORDED[title]
        simulated = wb.memory.profile(run, model, inputs)
        gc.collect()
        rows.append([title])
        for ours, real, limit in zip((simulated.allocated, simulated.expected), measured, LIMITS, strict=True):
            rows[-1] += [f"{real / 2**20:.0f}", f"{ours / real - 1:+.1%}"]
            passed &= abs(ours / real - 1) <= limit
        print(*rows[-1], file=sys.stderr, flush=True)
    source = f"measured on {torch.cuda.get_device_name()}" if has_gpu else "recorded on an H100"
    print(Table(f"Peaks {source}", ["call", "allocated, MiB", "simulated", "expected, MiB", "simulated"], rows).text())
    sys.exit(not passed)
