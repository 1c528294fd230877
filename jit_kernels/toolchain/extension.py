"""The one call to `torch.utils.cpp_extension.load`, with what it gets wrong set right around it."""

import logging
import os
import re
import shlex
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jit_kernels.toolchain.programs import WINDOWS, BuildFailure, msvc_environment, ninja

__all__: list[str] = []

# torch takes its tools from the environment and from its module's globals, which all threads share.
_TURN = threading.Lock()


def compile_library(
    entry: Path,
    *,
    cxx: Path,
    flags: Sequence[str] = (),
    link_flags: Sequence[str] = (),
    homes: Mapping[str, Path] | None = None,
) -> Path:
    """Builds `entry` into a library beside it. `homes` stand in for torch's guesses, such as CUDA_HOME."""
    from unittest import mock

    # On import it guesses CUDA_HOME, and logs a warning about a guess that we will not use.
    with mock.patch.object(logging.getLogger("torch.utils.cpp_extension"), "disabled", True):
        from torch.utils import cpp_extension

    on_gpu = entry.suffix == ".cu"
    environment = {**os.environ, **msvc_environment()}
    environment["PATH"] = os.pathsep.join([environment.get("PATH", ""), str(ninja().parent)])
    environment["TORCH_DONT_CHECK_COMPILER_ABI"] = (
        "1"  # it would warn of clang; a C interface has no ABI to miss
    )
    with _TURN, ExitStack() as stack:
        if not WINDOWS:
            environment["CXX"] = str(stack.enter_context(_plain(cxx.parent)) / cxx.name)
            for variable in ("CC", "PYTORCH_NVCC"):  # the toolchain has chosen, and keyed the cache by it
                environment.pop(variable, None)
        stack.callback(_set_environment, dict(os.environ))
        _set_environment(environment)
        for name, home in {"TORCH_LIB_PATH": Path(cpp_extension.TORCH_LIB_PATH), **(homes or {})}.items():
            stack.enter_context(
                mock.patch.object(cpp_extension, name, str(stack.enter_context(_plain(home))))
            )
        folder = stack.enter_context(_plain(entry.parent))
        try:
            library = cpp_extension.load(
                # torch skips the build of a name that this process has tried before, even in vain.
                name=f"kernels_{uuid.uuid4().hex[:12]}",
                sources=[str(folder / entry.name)],
                extra_cflags=[] if on_gpu else _escape(flags),
                extra_cuda_cflags=_escape(flags) if on_gpu else [],
                extra_ldflags=_escape([*_DROP_UNUSED_LIBRARIES, *link_flags]),
                build_directory=str(folder),
                is_python_module=False,
            )
        except (RuntimeError, OSError) as error:
            raise BuildFailure(
                f"{error}\n{error.__cause__}" if isinstance(error, OSError) else error
            ) from None
    return entry.with_name(Path(library).name)


_DROP_UNUSED_LIBRARIES = {"win32": [], "darwin": ["-Wl,-dead_strip_dylibs"]}.get(
    sys.platform, ["-Wl,--as-needed"]
)


def _set_environment(wanted: Mapping[str, str]) -> None:
    """Touches only what differs, as other threads may be reading the rest."""
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in wanted.items() if os.environ.get(name) != value})


def _escape(flags: Sequence[str]) -> list[str]:
    """torch pastes flags into a ninja file as they are; only on Windows does it quote them."""
    return [(flag if WINDOWS else shlex.quote(flag)).replace("$", "$$") for flag in flags]


@contextmanager
def _plain(folder: Path) -> Iterator[Path]:
    """A path to `folder` that neither ninja nor the shell will misread."""
    if WINDOWS or re.fullmatch(r"[\w/.+@-]+", str(folder), re.ASCII):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "link")
        link.symlink_to(folder)
        yield link
