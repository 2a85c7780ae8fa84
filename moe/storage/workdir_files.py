"""The files that identify a workdir."""

from pathlib import Path

LOCK_FILE = ".lock"
MANIFEST_FILE = "manifest.json"


def is_workdir(directory: Path) -> bool:
    """Returns whether a run has written to `directory`."""
    return (directory / MANIFEST_FILE).is_file() and (directory / LOCK_FILE).is_file()
