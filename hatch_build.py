"""Packaging: `flad.py` becomes the wheel's `flad/__init__.py`."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PackageInit(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # In an editable install that copy would hide the checkout, and find none of its folders.
        if version != "editable":
            build_data["force_include"]["flad.py"] = "__init__.py"
