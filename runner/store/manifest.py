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
    listed = {cell["folder"] for cell in cells}
    earlier = [c for c in listed_cells(folder) if (folder / c["folder"]).exists()]
    cells = cells + [cell for cell in earlier if cell["folder"] not in listed]
    manifest = {"format_version": FORMAT_VERSION, **sections, "cells": cells}
    write_json(folder / "sweep.json", manifest)
