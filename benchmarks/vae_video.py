"""Video decodes with random weights: stock, diffusers' tiles, fastvae if it is installed, and `wb.vae`.

Give the names of cases to run only those. They need a card of 40 GiB, and a quarter of an hour on an H100. With
`--once`, each decode is timed a single time after its warm-up, which takes four minutes.
"""

import sys
from functools import partial

import torch

from workbench.studies.vae.benchmark import compare_methods, random_vae, time_ours_only
from workbench.studies.vae.video import WAN_TILE

compare_wan = partial(compare_methods, tile=WAN_TILE)
CASES = {  # the benchmark, the VAE and its dtype, the clip's size, and the budgets
    "wan-720p": (compare_wan, "wan", torch.bfloat16, (81, 720, 1280), [None, "2GiB"]),
    "wan-480p": (compare_wan, "wan", torch.bfloat16, (81, 480, 832), ["1GiB"]),
    "wan-2.2": (compare_wan, "wan-2.2", torch.bfloat16, (121, 704, 1280), [None, "4GiB"]),
    "ltx": (compare_methods, "ltx", torch.bfloat16, (121, 704, 1216), ["2GiB"]),
    "wan-1080p-to-host": (
        partial(time_ours_only, output_device="cpu"),
        "wan",
        torch.bfloat16,
        (321, 1080, 1920),
        "4GiB",
    ),
    "wan-720p-fp32": (time_ours_only, "wan", torch.float32, (81, 720, 1280), "4GiB"),
}

if __name__ == "__main__":
    chosen = [word for word in sys.argv[1:] if word != "--once"]
    if unknown := set(chosen) - CASES.keys():
        sys.exit(f"There is no case {min(unknown)!r}; choose from: {', '.join(CASES)}.")
    with torch.no_grad():
        for name in chosen or CASES:
            benchmark, model, dtype, size, budgets = CASES[name]
            result = benchmark(name, random_vae(model, dtype), size, budgets, once="--once" in sys.argv)
            print(result, end="\n\n", flush=True)
