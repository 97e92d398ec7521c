"""The code and the data as they are now. Each is read once, for all the runs that share it."""

from pathlib import Path
from typing import Any

from ...utils.data import DATASETS
from ...utils.data.scenario import content_fingerprint, read_content
from ...utils.errors import InputError
from ...utils.files import digest
from ...utils.options import parse
from .code.version import CodeVersion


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
        self._known: dict[str, str | None] = {}

    def fingerprint(self, config: dict[str, Any]) -> str | None:
        """Return that of a run's data set, or None if it is not at hand."""
        kind = DATASETS.get(config["dataset"])
        if self._root is None or kind is None or config["continues"]:
            return None
        values = {key: config[key] for key in kind.model_fields if key in config}
        if (key := digest([config["dataset"], values])) not in self._known:
            try:
                dataset = parse(kind, values)
                names, content = dataset.class_names(self._root), read_content(dataset, self._root)
                self._known[key] = content_fingerprint(names, content)
            except InputError:
                self._known[key] = None
        return self._known[key]
