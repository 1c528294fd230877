"""diffusers' transformers, the adaptive norms that they share with other models, and VAEs."""

from importlib import import_module

from workbench.patches.swap import Swap

_FILES = {  # and the module of `diffusers.models` that each patches
    "norms": "normalization",
    "gelu": "activations",
    "flux": "transformers.transformer_flux",
    "flux2": "transformers.transformer_flux2",
    "qwen": "transformers.transformer_qwenimage",
    "z_image": "transformers.transformer_z_image",
    "krea2": "transformers.transformer_krea2",
    "sd3": "transformers.transformer_sd3",
    "wan": "transformers.transformer_wan",
    "vaes": "autoencoders",
}

SWAPS: list[Swap] = []
UNAVAILABLE: dict[str, Exception] = {}
"""By diffusers' module: why its patches cannot be loaded with this release. The others' still are."""

for _file, _stock in _FILES.items():
    try:
        SWAPS += import_module(f"{__name__}.{_file}").SWAPS
    except (ImportError, AttributeError) as _error:
        UNAVAILABLE[f"diffusers.models.{_stock}"] = _error
