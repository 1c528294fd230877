"""Writing a user's file."""

import os
from pathlib import Path

from workbench.errors import InputError

__all__: list[str] = []


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    """It takes the place of an earlier file only once it is complete."""
    target = Path(path).expanduser()
    try:
        if target.exists() and not target.is_file():  # such as /dev/stdout, which must not be replaced
            target.write_bytes(content)
            return
        target = target.resolve()
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            draft.write_bytes(content)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from None
