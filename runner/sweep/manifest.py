"""sweep.json: which runs a folder is meant to hold."""

from pathlib import Path
from typing import Any

from ...utils.files import write_json
from ...utils.logs import log
from ..store.checkpoints import (
    FORMAT_VERSION,
    DamagedFileError,
    read_stored_json,
    require_readable_version,
)
from ..training.plan import outline
from .definition import Sweep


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


def write_manifest(folder: Path, sweep: Sweep, data_dir: Path) -> None:
    """List the whole sweep, even if only a slice runs now, so that a report can show the gaps."""
    cells = [
        {
            "folder": cell.folder.as_posix(),
            "labels": cell.labels,
            "context": cell.context,
            "tasks": len(outline(cell.config, data_dir).tasks),
            "identity": cell.config.identity(),
            "config": cell.config.values(),
        }
        for cell in sweep.cells
    ]
    listed = {cell["folder"] for cell in cells}
    cells += [
        cell
        for cell in listed_cells(folder)
        if cell["folder"] not in listed and (folder / cell["folder"]).exists()
    ]
    sections = sweep.file.model_dump(mode="json", exclude={"base", "axes", "overrides", "slurm"})
    write_json(
        folder / "sweep.json", {"format_version": FORMAT_VERSION, **sections, "cells": cells}
    )
