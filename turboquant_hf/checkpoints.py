"""Which weights a model's name stands for."""

import os
from pathlib import Path

from huggingface_hub import constants


def commit_of(name_or_path: str) -> str | None:
    """The hub commit that a config's `name_or_path` was loaded from, or None if that is in doubt.

    A config does not record its revision, so a hub name tells the commit only while the hub's cache
    holds a single one of that repository. Of folders, only the cache's own say what they hold.
    """
    if not name_or_path:
        return None
    if os.path.exists(name_or_path):
        folder = Path(name_or_path).resolve()
        return folder.name if folder.parent.name == "snapshots" else None
    try:
        commits = os.listdir(Path(constants.HF_HUB_CACHE, f"models--{name_or_path.replace('/', '--')}", "snapshots"))
    except OSError:
        return None
    return commits[0] if len(commits) == 1 else None
