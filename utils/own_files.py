"""Writing into a user's folder without replacing anything of theirs."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from .errors import InputError
from .files import read_json, write_atomically, write_json


def _hash(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def not_ours(paths: list[Path]) -> InputError:
    return InputError(
        f"This would replace {', '.join(map(str, paths))}, which this command did not write or "
        "which has been edited since. Choose another --output, or pass --overwrite."
    )


class OwnFiles:
    """The files of one command in one folder. A hidden index there says what it wrote before."""

    def __init__(self, folder: Path, command: str, overwrite: bool = False) -> None:
        self.folder, self._overwrite = folder, overwrite
        self._index = folder / f".{command}-files.json"
        self.contents: dict[str, bytes] = {}

    def add(self, name: str, content: str | bytes) -> Path:
        data = content.encode(errors="replace") if isinstance(content, str) else content
        self.contents[name] = data
        return self.folder / name

    def write(self, outdated: str | None = None) -> None:
        """Write all files or none. Earlier ones of ours that match `outdated` are removed."""
        earlier = self._earlier()

        def is_ours(name: str) -> bool:
            path = self.folder / name
            found = _hash(path.read_bytes()) if path.is_file() else None
            same = found == _hash(self.contents.get(name, b""))
            return found is None or same or earlier.get(name, "") in (found, None)

        if not self._overwrite and (theirs := [n for n in self.contents if not is_ours(n)]):
            raise not_ours([self.folder / name for name in theirs])
        hashes = {name: _hash(content) for name, content in self.contents.items()}
        # Until all are written, a file may be in either state.
        write_json(self._index, {"files": earlier | dict.fromkeys(hashes)})
        for name, content in self.contents.items():
            write_atomically(self.folder / name, content)
        for name in earlier.keys() - hashes.keys():
            if outdated and re.fullmatch(outdated, name) and is_ours(name):
                (self.folder / name).unlink(missing_ok=True)
                del earlier[name]
        write_json(self._index, {"files": earlier | hashes})

    def _earlier(self) -> dict[str, str | None]:
        """Return the hash of each file, or None where any content counts as ours."""
        with suppress(InputError, TypeError):
            files = read_json(self._index).get("files", {})
            return files if isinstance(files, dict) else dict.fromkeys(map(str, files))
        return {}
