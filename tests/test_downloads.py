"""Downloads, from a server on this machine that cuts, stalls and refuses on request."""

import hashlib
import http.server
import io
import random
import re
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from flad import InputError
from flad.utils.data.sets import download
from flad.utils.data.sets.download import Remote

CONTENT = random.Random(0).randbytes(2_500_000)
PIECE = 600_000
DATA = Path("data")


class Host(http.server.BaseHTTPRequestHandler):
    """Sends the server's `content`. Each transfer uses up one of its `faults`."""

    def do_GET(self):
        site, asked = self.server, self.headers["Range"]
        start = int(asked[6:-1]) if asked and site.resumes else 0
        # A client that holds a part first asks for the whole, to learn its length.
        probe = not asked and site.resumes and any(p.stat().st_size for p in site.parts())
        fault = site.faults.pop(0) if site.faults and not probe else None
        if isinstance(fault, int):
            return self.send_error(fault)
        body, size = site.content[start:], len(site.content)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
        self.end_headers()
        if not probe:
            site.starts.append(start)
            self.wfile.write(body[:PIECE] if fault else body)
        if fault == "stall":
            self.rfile.read()

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "PAUSES", (0, 0))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.content, server.faults, server.starts, server.resumes = CONTENT, [], [], True
        server.parts = lambda: DATA.rglob("*.part")
        server.handle_error = lambda *_: None
        server.remote = lambda name="f.bin": Remote(
            f"http://127.0.0.1:{server.server_port}/{name}", hashlib.md5(server.content).hexdigest()
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("faults", [["cut"] * 4, ["stall"], [503, "cut"]], ids=str)
def test_a_broken_transfer_goes_on_where_it_stopped(site, faults, monkeypatch):
    monkeypatch.setattr(download, "STALL_SECONDS", 0.5 if "stall" in faults else 30)
    site.faults += faults
    path = download.download(site.remote(), DATA)
    assert path.read_bytes() == CONTENT and site.starts.count(0) == 1 and len(site.starts) > 1
    Path("ordinary").touch()
    assert path.stat().st_mode == Path("ordinary").stat().st_mode


def test_the_next_command_goes_on_from_the_bytes_of_a_failed_one(site):
    site.faults += ["cut", *[503] * 20]
    with pytest.raises(InputError, match="The same command goes on"):
        download.download(site.remote(), DATA)
    site.faults.clear(), site.starts.clear()
    assert download.download(site.remote(), DATA).read_bytes() == CONTENT
    assert len(site.starts) == 1 and 0 < site.starts[0] <= PIECE


def test_a_host_that_cannot_resume_is_asked_for_the_whole_again(site):
    site.faults, site.resumes = ["cut"], False
    assert download.download(site.remote(), DATA).read_bytes() == CONTENT
    assert not list(site.parts())


@pytest.mark.parametrize(("faults", "cause"), [([], "checksum"), ([404], "404")])
def test_a_failed_download_leaves_nothing_and_says_what_to_put_where(site, faults, cause):
    remote = site.remote()
    site.faults, site.content = faults, b"another file"
    with pytest.raises(InputError, match=f"{cause}.*Get f.bin.*{re.escape(str(DATA.resolve()))}"):
        download.download(remote, DATA)
    assert not (DATA / "f.bin").exists() and not list(site.parts())


def archive(name, member="set/batch", content=CONTENT[:3000] * 2):
    buffer = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as zipped:
            zipped.writestr(member, content)
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
            info = tarfile.TarInfo(member)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def test_jobs_that_start_together_fetch_once(site):
    site.content = archive("a.tar.gz", content=CONTENT)

    def job(_):
        download.download_folder(site.remote("a.tar.gz"), DATA / "set")
        return (DATA / "set/batch").read_bytes()

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(job, range(3))) == {CONTENT}
    assert site.starts == [0]


@pytest.mark.parametrize("name", ["a.tar.gz", "a.zip"])
def test_a_flipped_bit_never_gives_other_data(site, name):
    site.content, refused = archive(name), 0
    for place in range(0, len(site.content), 61):
        damaged, folder = bytearray(site.content), Path(str(place))
        damaged[place] ^= 4
        folder.mkdir(), (folder / name).write_bytes(damaged)
        try:
            download.download_folder(site.remote(name), folder / "set")
        except InputError as error:
            refused += 1
            assert name in str(error) and not (folder / "set").exists()
        else:
            assert (folder / "set/batch").read_bytes() == CONTENT[:3000] * 2
    assert refused > 45 and not site.starts


def test_a_sound_archive_that_is_not_the_published_one_is_refused(site):
    DATA.mkdir(), (DATA / "a.tar.gz").write_bytes(archive("a.tar.gz"))
    with pytest.raises(InputError, match="not the published file"):
        download.download_folder(site.remote("a.tar.gz"), DATA / "set")
    assert not (DATA / "set").exists() and (DATA / "a.tar.gz").exists()


@pytest.mark.parametrize("name", ["a.tar.gz", "a.zip"])
def test_archives_stay_inside_their_folder_and_their_limit(name, monkeypatch):
    for member in ("../escaped", str(Path("escaped").resolve())):
        Path(name).write_bytes(archive(name, member))
        with pytest.raises(InputError, match="outside"):
            download.unpack(Path(name), Path("out"))
    monkeypatch.setattr(download, "MAX_UNPACKED_BYTES", 99)
    Path(name).write_bytes(archive(name))
    with pytest.raises(InputError, match="more than"):
        download.unpack(Path(name), Path("out"))
    assert not Path("escaped").exists() and not Path("out").exists()
