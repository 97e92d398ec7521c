"""sweep.json: which runs a folder is meant to hold."""

from pathlib import Path
from typing import Any

from ...utils.files import read_json, write_json
from ..store.checkpoints import FORMAT_VERSION, require_readable_version
from ..training.plan import outline
from .definition import Sweep


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / "sweep.json")
    require_readable_version(manifest, folder / "sweep.json")
    return manifest


def write_manifest(folder: Path, sweep: Sweep, data_dir: Path) -> None:
    """List the whole sweep, even if only a slice runs now, so that a report can show the gaps."""
    cells = [
        {
            "folder": cell.folder.as_posix(),
            "labels": cell.labels,
            "tasks": len(outline(cell.config, data_dir).tasks),
            "identity": cell.config.identity(),
            "config": cell.config.values(),
        }
        for cell in sweep.cells
    ]
    if (folder / "sweep.json").exists():
        listed = {cell["folder"] for cell in cells}
        earlier = read_manifest(folder)["cells"]
        cells += [
            c for c in earlier if c["folder"] not in listed and (folder / c["folder"]).exists()
        ]
    sections = sweep.file.model_dump(mode="json", include={"description", "select", "plot"})
    write_json(
        folder / "sweep.json", {"format_version": FORMAT_VERSION, **sections, "cells": cells}
    )
