"""Plans each stage of a pipeline as `fit` would, for a card that need not be here."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from workbench._util.tables import ellipsize, plural, printable
from workbench.errors import InputError
from workbench.memory.allocator_model import round_up
from workbench.memory.cards import card_named, cards, vram_of
from workbench.memory.fitting.api import HEADROOM
from workbench.memory.fitting.call_plan import CallPlan, all_resident, plan_call, tightest_chunking, vae_share
from workbench.memory.fitting.chunking import Chunking
from workbench.memory.fitting.dry_run import dry_run
from workbench.memory.fitting.op_times import HOST_SECONDS_PER_OP
from workbench.memory.fitting.planner import SPREAD_BY
from workbench.memory.fitting.sharing import is_denoiser, spared_for_others
from workbench.memory.planning import quantised
from workbench.memory.planning.configs import load_pipeline
from workbench.memory.planning.result import PipelinePlan, Stage
from workbench.memory.planning.steps import DENOISERS, Arguments, Latents, prompt_arguments
from workbench.memory.sizes import Size, format_size, parse_card, parse_pixels
from workbench.patches import patch
from workbench.traffic.roofs import Roofs, roofs_of_card
from workbench.vae.advice import modelled_job
from workbench.vae.api import DEFAULT_BUDGET_SHARE
from workbench.vae.calibration import check_frames
from workbench.vae.from_diffusers import input_shape, pixels_per_latent, whole_frames
from workbench.vae.models import class_of
from workbench.vae.planning import min_budget, plan_for

MAX_SIDE = 8192
_CONTEXT_BYTES = 512 * 2**20
"""What the driver takes for a process before its first tensor."""
_DEPTH_MARGIN = 1.1
"""The search for the largest size runs a few blocks. All of them may leave this much more memory fragmented."""
_PCIE_LANE = {3: 0.985e9, 4: 1.969e9, 5: 3.938e9}  # bytes a second, by generation
_LINK_SHARE = 0.75
"""Of PCIe's rate, which copies are assumed to reach. H100s in different hosts have measured 0.64 to 0.88."""


@dataclass(frozen=True)
class Card:
    title: str
    budget: int
    roofs: Roofs | None = None
    """None if it is unknown, or lacks bf16."""
    link_rate: float = 0.0
    conv: str = "cudnn"
    windows_budget: int = 0
    """0 unless it is less than the card."""


def card_for(card: Size, windows_budget: Size | None = None) -> Card:
    vram, key = vram_of(card), card_named(str(card))
    allowed = vram if windows_budget is None else min(vram, parse_card(windows_budget, "budget"))
    budget = max(0, allowed - _CONTEXT_BYTES - HEADROOM) >> 20 << 20
    windows = allowed if allowed < vram else 0
    if key is None:
        return Card(f"a card of {format_size(vram)}", budget, windows_budget=windows)
    roofs, (generation, lanes) = roofs_of_card(key), cards()[key].get("pcie") or (3, 0)
    link_rate = _LINK_SHARE * lanes * _PCIE_LANE[generation]
    conv = "miopen" if "AMD" in roofs.device else "cudnn"
    title = f"{roofs.device} ({format_size(vram)})"
    return Card(title, budget, roofs if "bf16" in roofs.flops else None, link_rate, conv, windows)


def plan_pipeline(
    model: str,
    size: str,
    card: Size,
    *,
    frames: int | None = None,
    budget: Size | None = None,
    weights: str = "bf16",
    text_weights: str = "bf16",
    fused_attention: bool = True,
) -> PipelinePlan:
    """The arguments are the options of `workbench plan pipeline`."""
    (width, height), target = parse_pixels(size), card_for(card, budget)
    planner = PipelinePlanner(model, weights, text_weights)
    with nullcontext() if fused_attention else sdpa_kernel(SDPBackend.MATH):
        return planner.plan(target, width, height, frames)


class PipelinePlanner:
    """Holds a pipeline's meta models, patched, so that several sizes and cards can be planned."""

    def __init__(self, model: str, weights: str = "bf16", text_weights: str = "bf16") -> None:
        formats = quantised.checked_format(weights, "weights"), quantised.checked_format(text_weights, "text weights")
        self._title, self._source = ellipsize(printable(model), 60, keep_end=True), load_pipeline(model)
        self.models = dict(
            sorted(self._source.models.items(), key=lambda item: (item[0] == "vae", is_denoiser(item[0])))
        )
        self.denoisers = list(filter(is_denoiser, self.models))
        if not self.denoisers or "vae" not in self.models:
            lacking = "vae" if self.denoisers else "transformer or unet"
            raise InputError(" ".join([f"{self._title} has no {lacking} that can be built.", *self._source.unpriced]))
        self._formats = dict.fromkeys(self.models, "bf16")
        self._formats |= {name: formats[1] for name in self.models if name.startswith("text_encoder")}
        self._formats |= dict.fromkeys(self.denoisers, formats[0])
        for name, part in self.models.items():
            quantised.store_as(part, self._formats[name])
            if name == "vae" or is_denoiser(name):
                patch(part)
        self._kind = DENOISERS.get(type(self.models[self.denoisers[0]]).__name__)

    def plan(
        self, card: Card, width: int, height: int, frames: int | None = None, *, search: bool = True
    ) -> PipelinePlan:
        """With `search`, it also finds the largest size that fits."""
        size, stages, held = self.checked_size(width, height, frames), list[Stage](), dict[str, int]()
        unpriced, plans = list(self._source.unpriced), dict[str, CallPlan]()
        for name, model in self.models.items():
            stage = Stage(name, self._formats[name], sum(weight.nbytes for weight in model.parameters()))
            try:
                plans[name] = self.plan_stage(name, card, *size)
            except _Unpriced as cause:
                unpriced.append(f"the working memory of {name}, since {cause}")
            else:
                spared = spared_for_others(name, self.models, held, card.budget)
                stage, held[name] = _priced(stage, plans[name], card, spared)
            stages.append(stage)
        is_searched = search and self.denoisers[0] in plans
        largest = self._largest_size(card, size, plans, stages) if is_searched else None
        clip = f"{plural(size[2], 'frame')} of " * (size[2] > 1)
        return PipelinePlan(
            title=f"{self._title}, {clip}{size[0]}×{size[1]}, on {card.title}",
            budget=card.budget,
            stages=tuple(stages),
            vae_budget=plans["vae"].chunking.vae_budget if "vae" in plans else None,
            largest_size=largest,
            python=self._python(card, *size),
            unpriced=(*unpriced, "the VAE's time", "LoRAs, ControlNets and input images", "other programs on the card"),
            notes=tuple(self._notes(card, largest, is_searched)),
        )

    def checked_size(self, width: int, height: int, frames: int | None) -> tuple[int, int, int]:
        """Rounded up to what the pipeline can make."""
        if not 0 < min(width, height) <= max(width, height) <= MAX_SIDE:
            raise InputError(f"the size is {width}×{height}; each side must be from 1 to {MAX_SIDE} pixels.")
        if not self._has_known_vae():
            return width, height, frames or 1
        frames = (self._kind.frames if self._kind else 1) if frames is None else frames
        check_frames(row := class_of(vae := self.models["vae"]), frames)
        if frames > 1 and not row.makes_video:
            raise InputError(f"frames is {frames}, but {self._title} makes single images.")
        return round_up(width, self._side_unit()), round_up(height, self._side_unit()), whole_frames(vae, frames)

    def _has_known_vae(self) -> bool:
        return type(self.models["vae"]).__module__.startswith("workbench.")

    def _side_unit(self) -> int:
        return int(pixels_per_latent(self.models["vae"])) * (self._kind.patch if self._kind else 1)

    def plan_stage(self, name: str, card: Card, width: int, height: int, frames: int) -> CallPlan:
        model = self.models[name]
        if name == "vae" and self._has_known_vae():
            return self._plan_vae(card, width, height, frames)
        arguments = self.arguments(name, width, height, frames)
        try:
            with _inference():
                return plan_call(model, model, ((), arguments), card.budget, card.roofs or roofs_of_card(SPREAD_BY))
        except Exception as error:
            cause = printable(" ".join(str(error).split()))
            raise _Unpriced(f"a call of this size raises {type(error).__name__}: {cause:.200}") from None

    def arguments(self, name: str, width: int, height: int, frames: int) -> Arguments:
        model = self.models[name]
        if name.startswith("text_encoder"):
            return prompt_arguments(model, 512)
        if not (is_denoiser(name) and self._kind and self._has_known_vae()):
            unknown = self.models["vae"] if is_denoiser(name) and self._kind else model
            raise _Unpriced(f"the planner does not know {type(unknown).__name__}")
        shape = input_shape(self.models["vae"], height, width, encode=False, frames=frames)
        return self._kind.arguments(model.config, Latents(*(1, *shape[2:])[-3:]), self._kind.prompt_tokens)

    def _plan_vae(self, card: Card, width: int, height: int, frames: int) -> CallPlan:
        vae = self.models["vae"]
        job = modelled_job(vae, height, width, torch.bfloat16, card.conv, False, frames)
        share = vae_share(CallPlan(vae, all_resident(vae), Chunking()), card.budget)
        peak = least if (least := min_budget(job)) > share else plan_for(job, share).peak_bytes
        return CallPlan(vae, all_resident(vae, peak, int(peak / DEFAULT_BUDGET_SHARE)), Chunking(vae_budget=share))

    def _largest_size(
        self, card: Card, size: tuple[int, int, int], plans: dict[str, CallPlan], stages: list[Stage]
    ) -> tuple[int, int] | None:
        """By bisection on the longer side, in steps of 128 pixels. It may need chunks."""
        if any(stage.fits is False and stage.name.startswith("text_encoder") for stage in stages):
            return None
        (width, height, frames), name, unit = size, self.denoisers[0], self._side_unit()
        model, least_weights = self.models[name], plans[name].layout(0).card_bytes

        def sides(steps: int) -> tuple[int, int]:
            scale = 128 * steps / max(width, height)
            return round_up(max(1, round(scale * width)), unit), round_up(max(1, round(scale * height)), unit)

        def fits(steps: int) -> bool:
            if not self._plan_vae(card, *sides(steps), frames).fits(card.budget):
                return False
            try:
                with _inference(), _fewer_blocks(model), tightest_chunking(card.budget).applied_to(model):
                    arguments = (), self.arguments(name, *sides(steps), frames)
                    workload = dry_run(model, model, arguments, roofs_of_card(SPREAD_BY))
            except Exception:  # beyond its position embeddings
                return False
            working = replace(plans[name], workload=workload).working_bytes
            return _DEPTH_MARGIN * working + least_weights <= card.budget

        asked, asked_fits = max(width, height) // 128, all(stage.fits is not False for stage in stages)
        low, high = (asked, MAX_SIDE // 128 + 1) if asked_fits else (0, asked + 1)
        while high - low > 1:
            low, high = (middle, high) if fits(middle := (low + high) // 2) else (low, middle)
        return (width, height) if asked_fits and low == asked else sides(low) if low else None

    def _python(self, card: Card, width: int, height: int, frames: int) -> str:
        clip = f", num_frames={frames}" * (frames > 1 or bool(self._kind and self._kind.frames > 1))
        imports, save = ["import diffusers, torch, workbench as wb"], 'result.images[0].save("image.png")'
        if clip:
            fps = self._kind.frame_rate(self.models[self.denoisers[0]].config) if self._kind else 24
            save = f'diffusers.utils.export_to_video(result.frames[0], "video.mp4", fps={fps})'
            imports.append("import imageio, imageio_ffmpeg  # saving needs both, and should not fail after the run")
        lines = [
            *imports,
            *quantised.loading_code(self._source.location, self._formats, self.denoisers),
            "wb.patch(pipe)",
            f'wb.memory.fit(pipe, budget="{card.budget >> 20}MiB")',
            f'result = pipe(prompt="A lighthouse at dawn", width={width}, height={height}{clip})',
            save,
        ]
        return "\n".join(lines)

    def _notes(self, card: Card, largest: tuple[int, int] | None, is_searched: bool) -> Iterator[str]:
        of_what = f"of the {format_size(card.windows_budget)} that you gave, " if card.windows_budget else ""
        yield f"The budget is {format_size(card.budget)}: {of_what}1 GiB is left to the driver and to libraries."
        if not card.windows_budget:
            yield "On Windows, or if the card drives a display, a process gets less: give that as --budget."
        if self._has_known_vae():
            yield "The VAE is in bf16. Its budget is for tensors; its working memory also has room for fragmentation."
        if card.roofs and self._kind:
            yield (
                f"Times are predicted for one call, from {card.roofs.flops['bf16'] / 1e12:.0f} TFLOP/s in bf16 "
                f"({card.roofs.source.split()[0]}), a link of {card.link_rate / 1e9:.0f} GB/s, and a CPU that takes "
                f"{HOST_SECONDS_PER_OP * 1e6:.0f} µs to launch an op. {self._kind.guidance}"
            )
        elif not card.roofs:
            yield "No time is predicted, since the card's bf16 speed is unknown. Give a card's name, such as rtx4070."
        if card.conv == "miopen" and torch.backends.cuda.flash_sdp_enabled():
            yield "If torch has no fused attention kernel for this card, add --no-fused."
        if largest:
            limit = ", which is as far as the planner looks" * (max(largest) >= MAX_SIDE)
            yield f"The largest size that fits is {largest[0]}×{largest[1]}{limit}."
        elif is_searched:
            yield "No size fits."


class _Unpriced(Exception):
    pass


@contextmanager
def _inference() -> Iterator[None]:
    """A model's warnings are about the run that is only being planned."""
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        yield


@contextmanager
def _fewer_blocks(model: nn.Module) -> Iterator[None]:
    """Cuts each long list of blocks to its first few and its last, which need about as much memory as all."""
    lists = [
        (module, name, blocks)
        for module in model.modules()
        for name, blocks in module.named_children()
        if isinstance(blocks, nn.ModuleList) and len(blocks) > 4
    ]
    first = 3 if len(lists) < 4 else 0  # a UNet's many lists are alike
    with ExitStack() as stack:
        for module, name, blocks in lists:
            stack.callback(setattr, module, name, blocks)
            setattr(module, name, blocks[:first] + blocks[-1:])
        yield


def _priced(stage: Stage, plan: CallPlan, card: Card, spared: int) -> tuple[Stage, int]:
    """The stage with its figures, and the bytes that it leaves on the card."""
    stage = replace(stage, working_bytes=plan.working_bytes, min_budget=plan.min_bytes, fits=plan.fits(card.budget))
    if not stage.fits:
        return replace(stage, runs=f"needs a budget of {format_size(plan.min_bytes, at_least=True)}"), 0
    layout = plan.layout_within(card.budget, spared)
    is_timed = card.roofs and plan.workload.seconds and (card.link_rate or not layout.streamed)
    seconds = layout.seconds(plan.workload, card.link_rate) if is_timed else None
    stage = replace(stage, resident_bytes=layout.resident_bytes, streamed_bytes=layout.streamed_bytes)
    return replace(stage, seconds=seconds, runs=str(plan.chunking)), layout.resident_bytes
