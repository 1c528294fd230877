"""Whole Swins with random weights: eager, timm's own SDPA, torch.compile and `wb.patch`, in interleaved rounds.

Give the names of cases to run only those. All of them need a card of 40 GiB.
"""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import timm
import torch
from torch import Tensor, nn
from torchvision.models.video import swin3d_t

import workbench as wb
from workbench.measure import default_device
from workbench.measure.timers import Timer
from workbench.measure.timings import Estimate
from workbench.suites.peers import peers

ROUNDS = 9
RELATIVE_ERROR = 2**-4  # of the logits against eager's; each candidate rounds to bf16 in its own places


class Case(NamedTuple):
    architecture: str
    batch: int
    size: tuple[int, ...]
    trains: bool = False


SWIN_T = "swin_tiny_patch4_window7_224"
CASES = {
    "inference": Case(SWIN_T, 192, (224, 224)),
    "training": Case(SWIN_T, 16, (512, 1024), trains=True),
    "base": Case("swin_base_patch4_window12_384", 32, (384, 384)),
    "v2": Case("swinv2_tiny_window16_256", 64, (256, 256)),
    "video": Case("swin3d_t", 4, (32, 224, 224)),
    "small-inference": Case(SWIN_T, 1, (224, 224)),
    "small-training": Case(SWIN_T, 8, (224, 224), trains=True),
}


def build(case: Case) -> nn.Module:
    if case.architecture == "swin3d_t":
        return swin3d_t().eval()
    model = timm.create_model(case.architecture, img_size=case.size, drop_path_rate=0.0).eval()
    for norm in model.modules():
        if isinstance(norm, nn.LayerNorm):
            nn.init.ones_(norm.weight)  # V2 starts them at zero, which would hide every block from the check
    return model


def candidates(stock: nn.Module) -> dict[str, Callable[[Tensor], Tensor]]:
    sdpa, exact, fused = (copy.deepcopy(stock) for _ in range(3))
    switches = [module for module in sdpa.modules() if hasattr(module, "fused_attn")]
    for module in switches:
        module.fused_attn = True
    wb.patch(exact)
    if not_fused := wb.patch(fused, fuse=True).not_fused:
        sys.exit(f"Not fused: {not_fused}")
    return peers(stock) | ({"timm's SDPA": sdpa} if switches else {}) | {"wb.patch": exact, "fused": fused}


@torch.no_grad()
def infer(model: nn.Module, images: Tensor) -> Tensor:
    return model(images)


def train(model: nn.Module, images: Tensor) -> Tensor:
    with torch.autocast(images.device.type, torch.bfloat16):
        logits = model(images)
    torch.autograd.grad(logits.float().logsumexp(1).mean(), list(model.parameters()))
    return logits.detach()


def by_the_wall_clock(calls: dict[str, Callable[[Tensor], Tensor]], images: Tensor) -> str:
    """One call at a time, with its launches, which `wb.bench` leaves out where it can."""
    timer, samples = Timer(images.device), {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            samples[name].append(timer.sample([partial(call, images)]).device)
    return "By the wall clock: " + "; ".join(f"{name} {Estimate.of(times)}" for name, times in samples.items())


def measure(case: Case) -> str:
    device, dtype = default_device(), torch.float32 if case.trains else torch.bfloat16
    run, what = (train, "training step under autocast") if case.trains else (infer, "bf16")
    calls = {name: partial(run, model) for name, model in candidates(build(case).to(device, dtype)).items()}
    make_images = partial(torch.randn, case.batch, 3, *case.size, dtype=dtype, device=device)
    result = wb.bench(
        calls,
        make_images,
        rounds=ROUNDS,
        ulps=float("inf"),
        relative=RELATIVE_ERROR,
        ceiling=False,
        title=f"{case.architecture}, {'×'.join(map(str, (case.batch, *case.size)))}, {what}",
    )
    return f"{result}\n{by_the_wall_clock(calls, make_images())}"


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - CASES.keys():
        sys.exit(f"There is no case {min(unknown)!r}; choose from: {', '.join(CASES)}.")
    for name in sys.argv[1:] or CASES:
        print(measure(CASES[name]), end="\n\n", flush=True)
