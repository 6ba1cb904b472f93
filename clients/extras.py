"""Says which extra to install, where an optional package is missing."""

import importlib.util

from loomwork.clients.errors import JobError


def require_extra(extra: str, purpose: str, *packages: str, otherwise: str = "") -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise JobError(
                f"{purpose} needs {package}: install Loomwork with its `{extra}` extra "
                f'(pip install ".[{extra}]" in a clone){otherwise}'
            )
