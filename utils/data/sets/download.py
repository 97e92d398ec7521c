"""Verified downloads and safe unpacking."""

import hashlib
import http.client
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from tqdm import tqdm

from ...errors import InputError

MAX_UNPACKED_BYTES = 8 << 30
MAX_MEMBERS = 1_000_000


class Remote(NamedTuple):
    """A published file and the MD5 sum that its publisher gives."""

    url: str
    md5: str

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[-1]


def download(remote: Remote, folder: Path) -> Path:
    """Return the file in `folder`, fetching it first unless it is there."""
    target = folder / remote.name
    if target.exists():
        return target
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".download-") as scratch:
            partial = Path(scratch) / remote.name
            if (found := _fetch(remote, partial)) != remote.md5:
                raise OSError(f"its checksum is {found}, not {remote.md5}")
            partial.replace(target)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"Could not download {remote.url} ({error}). Get {remote.name} another way and put it "
            f"in {folder.resolve()}, or point --data-dir at the folder that holds the data."
        ) from None
    return target


def _fetch(remote: Remote, path: Path) -> str:
    checksum = hashlib.md5(usedforsecurity=False)
    with urllib.request.urlopen(remote.url, timeout=30) as response, path.open("wb") as file:
        total = int(response.headers.get("Content-Length", 0)) or None
        with tqdm(desc=remote.name, total=total, unit="B", unit_scale=True, disable=None) as bar:
            while chunk := response.read(1 << 16):
                file.write(chunk)
                checksum.update(chunk)
                bar.update(len(chunk))
                if file.tell() > MAX_UNPACKED_BYTES:
                    raise OSError("it is larger than 8 GiB")
    return checksum.hexdigest()


def download_folder(remote: Remote, target: Path) -> None:
    """Make sure that `target` exists: it is the top folder of the archive `remote`."""
    if target.exists():
        return
    archive = download(remote, target.parent)
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".unpack-") as scratch:
            unpack(archive, Path(scratch))
            if not target.exists():  # Another run may have finished first.
                (Path(scratch) / target.name).rename(target)
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
        raise InputError(f"Could not unpack {archive} ({error}). Delete it and retry.") from None


def unpack(archive: Path, folder: Path) -> None:
    """Unpack the plain files of a zip or tar archive, refusing one that leaves `folder`."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            _check_members(archive, ((m.filename, m.file_size) for m in zipped.infolist()))
            zipped.extractall(folder)
        return
    with tarfile.open(archive) as tar:
        _check_members(archive, ((member.name, member.size) for member in tar))
        for member in tar:
            if member.isfile() and (source := tar.extractfile(member)):
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / member.name).open("wb") as file:
                    shutil.copyfileobj(source, file)


def _check_members(archive: Path, members: Iterable[tuple[str, int]]) -> None:
    total = 0
    for count, (name, size) in enumerate(members):
        if any(p.anchor or ".." in p.parts for p in (PurePosixPath(name), PureWindowsPath(name))):
            raise InputError(f"{archive} would write outside its folder: {name!r}.")
        total += size
        if total > MAX_UNPACKED_BYTES or count >= MAX_MEMBERS:
            raise InputError(f"{archive} unpacks to more than 8 GiB or {MAX_MEMBERS:,} files.")
