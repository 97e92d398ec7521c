"""Verified downloads and safe unpacking."""

import hashlib
import shutil
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from filelock import FileLock, Timeout
from tqdm import tqdm

from ...errors import InputError, first_line
from ...logs import log

MAX_UNPACKED_BYTES = 8 << 30
MAX_MEMBERS = 1_000_000
#: Seconds of silence after which a connection counts as lost.
STALL_SECONDS = 30.0
#: Seconds to wait before each further try, for as long as no new bytes arrive.
PAUSES = (0.0, 1.0, 2.0, 4.0)


class Remote(NamedTuple):
    """A published file and the MD5 sum that its publisher gives."""

    url: str
    md5: str

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[-1]


def download(remote: Remote, folder: Path) -> Path:
    """Return the file in `folder`, fetching it first unless it is there."""
    target, scratch = folder / remote.name, folder / f".{remote.name}.download"
    if target.exists():
        return target
    try:
        with _alone(target):
            if not target.exists():
                log.info("Downloading %s", remote.url)
                _keep_if_intact(_fetch(remote, scratch), remote, target)
    except OSError as error:
        kept = "The same command goes on from the bytes that arrived. " if _size(scratch) else ""
        raise InputError(
            f"Could not download {remote.url} ({error}). {kept}Get {remote.name} another way and "
            f"put it in {folder.resolve()}, or point --data-dir at the folder that holds the data."
        ) from None
    return target


@contextmanager
def _alone(target: Path) -> Iterator[None]:
    """Let one process at a time make `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another process that is getting %s.", target)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _fetch(remote: Remote, scratch: Path) -> Path:
    """Go on from the bytes that `scratch` holds, and try again for as long as more arrive.

    gdown's own retries are a fixed number for the whole file, and leave out a busy host's 503.
    """
    import gdown

    scratch.mkdir(exist_ok=True)
    path, most, pauses = scratch / remote.name, _size(scratch), list(PAUSES)
    while True:
        try:
            _transfer(remote.url, path)
            return path
        except (OSError, gdown.DownloadError) as error:
            failure = error
        if "byte range" in str(failure):
            # The host would not resume. That may pass, so the old bytes stay until new ones are in.
            with (
                tempfile.TemporaryDirectory(dir=scratch) as other,
                suppress(OSError, gdown.DownloadError),
            ):
                _transfer(remote.url, Path(other, remote.name))
                return Path(other, remote.name).replace(path)
        if _size(scratch) > most:
            most, pauses = _size(scratch), list(PAUSES)
        status = getattr(getattr(failure, "response", None), "status_code", None)
        if not pauses or status in (401, 403, 404, 410):
            raise OSError(first_line(failure))
        time.sleep(pauses.pop(0))


def _transfer(url: str, path: Path) -> None:
    import gdown

    with tqdm(desc=path.name, unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def advance(done: int, total: int | None) -> None:
            if done > MAX_UNPACKED_BYTES:
                raise InputError(f"Could not download {url}: it is larger than 8 GiB.")
            bar.total = total
            bar.update(done - bar.n)

        gdown.download(
            url,
            str(path),
            resume=True,
            timeout=STALL_SECONDS,
            progress=advance,
            quiet=True,
            use_cookies=False,
            user_agent="flad-cil",
        )


def _keep_if_intact(path: Path, remote: Remote, target: Path) -> None:
    if (found := _md5(path)) == remote.md5:
        path.chmod(path.parent.stat().st_mode & 0o666)  # A temporary file is its owner's alone.
        path.replace(target)
    shutil.rmtree(path.parent)
    if found != remote.md5:
        raise OSError(f"its checksum is {found}, not {remote.md5}")


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*") if path.is_file())


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def download_folder(remote: Remote, target: Path) -> None:
    """Make sure that `target` exists: it is the top folder of the archive `remote`."""
    if target.exists():
        return
    archive = download(remote, target.parent)
    if (found := _md5(archive)) != remote.md5:
        raise InputError(
            f"{archive} is not the published file: its MD5 sum is {found}, not {remote.md5}. "
            "Delete it to have it downloaded."
        )
    try:
        with (
            _alone(target),
            tempfile.TemporaryDirectory(dir=target.parent, prefix=".unpack-") as scratch,
        ):
            if target.exists():
                return
            unpack(archive, Path(scratch))
            if not (Path(scratch) / target.name).is_dir():
                raise OSError(f"it holds no folder {target.name}")
            (Path(scratch) / target.name).rename(target)
    except InputError:
        raise
    except Exception as error:  # A damaged archive can raise anything.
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
        # Contents alone are copied, with no link, owner or mode. Python 3.11.2 has no `filter`.
        for member in tar:
            if member.isfile() and (content := tar.extractfile(member)):
                (target := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as file:
                    shutil.copyfileobj(content, file)
        # tar has no checksum of its content. gzip's comes after the last file.
        while tar.fileobj and tar.fileobj.read(1 << 20):
            pass


def _check_members(archive: Path, members: Iterable[tuple[str, int]]) -> None:
    total = 0
    for count, (name, size) in enumerate(members):
        if any(p.anchor or ".." in p.parts for p in (PurePosixPath(name), PureWindowsPath(name))):
            raise InputError(f"{archive} would write outside its folder: {name!r}.")
        total += size
        if total > MAX_UNPACKED_BYTES or count >= MAX_MEMBERS:
            raise InputError(f"{archive} unpacks to more than 8 GiB or {MAX_MEMBERS:,} files.")
