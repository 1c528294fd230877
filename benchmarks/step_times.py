"""The planner's step times against an H100's: recorded ones of stock models, and on that card, patched ones now.

It exits with 1 if an error is over 15%. docs/benchmarks.md says which steps the planner's shares were fitted to.
"""

import gc
import sys
from functools import partial

import torch

import workbench as wb
from workbench._util.tables import Table
from workbench.memory.fitting.dry_run import dry_run
from workbench.memory.planning.pipeline import PipelinePlanner
from workbench.studies.fit.steps import median_seconds, random_inputs, with_random_weights
from workbench.traffic.roofs import roofs_for_device_name, roofs_of_card

RECORDED_MS = {  # eager bf16 on 2026-12-25, with torch 2.11 and diffusers 0.43; by width, height and frames
    ("flux", 1024, 1024, 1): 182,
    ("z-image", 1024, 1024, 1): 154,
    ("krea-2", 1024, 1024, 1): 280,
    ("flux2", 1024, 1024, 1): 87,
    ("sd3", 1024, 1024, 1): 191,
    ("wan", 832, 480, 81): 620,
    ("wan-14b", 1280, 720, 81): 2444,  # 8 of its blocks
}
NOT_RECORDED = [("qwen-image", 1328, 1328, 1), ("ltx", 768, 512, 97)]
NOT_RECORDED += [("sdxl", side, side, 1) for side in (768, 1024, 2048)]

if __name__ == "__main__":
    roofs = roofs_for_device_name(torch.cuda.get_device_name()) if torch.cuda.is_available() else None
    if torch.cuda.is_available() and not roofs:
        sys.exit(f"data/cards.json has no roofs for {torch.cuda.get_device_name()}.")
    rows, errors = [], []
    for case in [*RECORDED_MS, *(NOT_RECORDED if roofs else [])]:
        planner = PipelinePlanner(case[0])
        model, inputs = planner.models[name := planner.denoisers[0]], planner.arguments(name, *case[1:])
        if case[0] == "wan-14b":
            model.blocks = model.blocks[:8]
        title, steps = f"{case[0]}, {case[1]}×{case[2]}", {}
        with torch.no_grad():
            if roofs:
                seconds = median_seconds(partial(with_random_weights(model, "cuda"), **random_inputs(inputs)))[0]
                steps["patched, measured"] = 1e3 * seconds, dry_run(model, model, ((), inputs), roofs)
                gc.collect()
            if case in RECORDED_MS:
                wb.patch(model).undo()
                steps["stock, recorded"] = RECORDED_MS[case], dry_run(model, model, ((), inputs), roofs_of_card("h100"))
        for kind, (ms, workload) in steps.items():
            errors.append(1e3 * workload.seconds / ms - 1)
            rows.append([title, kind, f"{ms:.0f}", f"{1e3 * workload.seconds:.0f}", f"{errors[-1]:+.1%}"])
            print(*rows[-1], file=sys.stderr, flush=True)
    print(Table("A step of the denoiser", ["model", "", "ms", "predicted", "error"], rows).text())
    sys.exit(max(map(abs, errors)) > 0.15)
