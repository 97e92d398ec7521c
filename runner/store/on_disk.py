"""The code and the data as they are now. Each is read once, for all the runs that share it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...utils.data import DATASETS, Dataset
from ...utils.data.scenario import content_fingerprint, data_stamp, read_content
from ...utils.errors import InputError
from ...utils.files import digest
from ...utils.options import parse
from .code.version import CodeVersion

Reader = Callable[[Dataset, Path], str | None]


class CodeOnDisk:
    def __init__(self) -> None:
        self._known: dict[str, tuple[list[str], str]] = {}

    def compare(self, version: CodeVersion) -> tuple[list[str], str]:
        """Return what has changed since a run was made, and the fingerprint of its code."""
        if (key := digest(vars(version))) not in self._known:
            self._known[key] = version.changed_on_disk(), version.fingerprint()
        return self._known[key]


class DataOnDisk:
    def __init__(self, root: Path | None) -> None:
        self._root = root
        self._known: dict[tuple[Reader, str], str | None] = {}

    def fingerprint(self, config: dict[str, Any]) -> str | None:
        """Return that of a run's data set, or None if it is not at hand."""
        return self._read(_fingerprint, config)

    def is_unchanged(self, config: dict[str, Any], record: dict[str, Any]) -> bool | None:
        """Say whether a run's data set is as in its run.json, or None if it is not at hand."""
        stamp = record.get("data_stamp")
        if stamp and stamp == self._read(data_stamp, config):
            return True  # Reading every image would take seconds, or minutes.
        today = self.fingerprint(config)
        return today == record["data"] if today else None

    def _read(self, reader: Reader, config: dict[str, Any]) -> str | None:
        kind = DATASETS.get(config["dataset"])
        if self._root is None or kind is None or config["continues"]:
            return None
        values = {key: config[key] for key in kind.model_fields if key in config}
        if (key := (reader, digest([config["dataset"], values]))) not in self._known:
            try:
                self._known[key] = reader(parse(kind, values), self._root)
            except InputError:
                self._known[key] = None
        return self._known[key]


def _fingerprint(dataset: Dataset, root: Path) -> str:
    return content_fingerprint(dataset.class_names(root), read_content(dataset, root))
