"""sweep.json: which runs a folder is meant to hold."""

from pathlib import Path
from typing import Any

from ...utils.files import write_json
from ...utils.logs import log
from .files import FORMAT_VERSION, DamagedFileError, read_stored_json, require_readable_version


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_stored_json(folder / "sweep.json", "Running the sweep again writes it anew.")
    require_readable_version(manifest, folder / "sweep.json")
    return manifest


def listed_cells(folder: Path) -> list[dict[str, Any]]:
    """Return the planned runs. The runs that exist do not depend on a damaged list."""
    try:
        return read_manifest(folder)["cells"] if (folder / "sweep.json").exists() else []
    except DamagedFileError as error:
        log.warning("%s", error)
        return []


def write_manifest(folder: Path, sections: dict[str, Any], cells: list[dict[str, Any]]) -> None:
    """List these runs, and those that an earlier form of the sweep has made."""
    earlier = {cell["folder"]: cell for cell in listed_cells(folder)}
    # Another slice of the sweep may have been started, and given its runs their `work`.
    cells = [earlier.pop(cell["folder"], {}) | cell for cell in cells]
    cells += [cell for name, cell in earlier.items() if (folder / name).exists()]
    manifest = {"format_version": FORMAT_VERSION, **sections, "cells": cells}
    write_json(folder / "sweep.json", manifest)
