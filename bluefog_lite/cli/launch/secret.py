"""Reads and makes the file that holds a job's secret."""

import os
import secrets
from pathlib import Path

from bluefog_lite.runtime.settings import SHORTEST_SECRET

_LONGEST_SECRET = 4096


def secret_in(file: Path, may_create: bool) -> str:
    """Read a secret, after writing a new one that only this user can read if there is none."""
    try:
        if may_create and not file.exists():
            with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as new:
                print(secrets.token_hex(32), file=new)
        with file.open(encoding="utf-8-sig") as stream:
            secret = stream.read(_LONGEST_SECRET + 1).strip()
    except OSError as error:
        raise ValueError(f"cannot use the secret file {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"the secret file {file} is not UTF-8 text") from None
    if not SHORTEST_SECRET <= len(secret) <= _LONGEST_SECRET or not secret.isprintable():
        limits = f"{SHORTEST_SECRET} to {_LONGEST_SECRET} printable characters"
        raise ValueError(f"the secret file {file} must hold one line of {limits}")
    return secret
