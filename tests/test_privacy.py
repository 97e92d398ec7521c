"""Nothing of the user's is replaced, and what they share holds nothing private."""

import io
import shutil
import socket
import zipfile
from pathlib import Path

import pytest
import torch
from fakes import fake
from helpers import MINI, ROOT, cli, tiny, train, write_images

import flad
from flad.utils.errors import InputError

OWN = {"dataset": "folder", "data_path": "private/photos", "image_size": 8, "max_classes": 4}


def own(learner, **keys):
    if not Path("private").exists():
        write_images("private/photos", "abcd", 10, size=8)
    return train(tiny(learner, **MINI, **OWN, memory_size=8) | keys)


@pytest.mark.parametrize("command", ["report", "compare"])
def test_a_report_replaces_only_what_it_wrote_and_nobody_has_edited(command, capsys):
    fake(tiny(), 50)
    arguments = [
        command,
        "runs",
        "--output",
        "paper",
        *["--formats", "none"] * (command == "report"),
    ]
    page = Path(f"paper/{command}.md")
    page.parent.mkdir(), page.write_text("Mine.")
    code, _, errors = cli(capsys, *arguments)
    assert code == 2 and "--overwrite" in errors and list(page.parent.iterdir()) == [page]
    assert cli(capsys, *arguments, "--overwrite")[0] == 0
    fake(tiny(), 50, 70)
    assert cli(capsys, *arguments)[0] == 0
    page.write_text(page.read_text() + "My remark.")
    assert cli(capsys, *arguments)[0] == 2 and page.read_text().endswith("My remark.")


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_an_export_replaces_only_an_export_and_names_no_path(suffix):
    folder = own("finetune")["folder"]
    checkpoint = Path(folder, "checkpoints/task-1.pt")
    with pytest.raises(InputError, match="--overwrite"):
        flad.export(folder, checkpoint)
    assert zipfile.is_zipfile(checkpoint)
    flad.export(folder, f"model.{suffix}")
    content = flad.export(folder, f"model.{suffix}", task=0).read_bytes()
    if suffix == "pt2":
        archive = zipfile.ZipFile(io.BytesIO(content))
        content = b"".join(map(archive.read, archive.namelist()))
    assert not any(
        str(path).encode() in content for path in (ROOT, Path.cwd(), Path(torch.__file__).parent)
    )


def test_records_and_reports_name_no_path_or_host():
    first = own("replay")["folder"]
    flad.extend(first, write_images("private/more", "xy", 5, size=8))
    own("replay", pretrained=str(Path(first, "checkpoints/task-1.pt").resolve()))
    flad.report("runs", formats=[], output="paper", save="paper/runs.jsonl")
    for file in filter(Path.is_file, Path("paper").rglob("*")):
        for secret in (str(Path.cwd()), str(ROOT), "private", f'"{socket.gethostname()}"'):
            assert secret not in file.read_text(), file
    assert "STALE" not in flad.report("paper/runs.jsonl", formats=[]).files[0].read_text()


def images_in(value):
    if isinstance(value, torch.Tensor):
        return len(value) if value.dtype == torch.uint8 and value.dim() == 4 else 0
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(map(images_in, inner))


@pytest.mark.parametrize(
    ("learner", "keys", "kept"),
    [("finetune", {}, 0), ("bic", {"split_ratio": 0.5}, 8), ("derpp", {"buffer_size": 5}, 5)],
)
def test_a_run_folder_holds_only_the_images_that_the_method_keeps(learner, keys, kept):
    folder = Path(own(learner, **keys)["folder"])
    assert sum(images_in(torch.load(file)) for file in folder.rglob("*.pt")) == kept


def test_an_extension_finds_the_old_test_images_in_the_cache_or_the_folder_or_does_without(capsys):
    folder, new = own("replay")["folder"], write_images("new", "xy", 5, first_label=4, size=8)
    shutil.move("private", "away")
    from_cache = flad.extend(folder, new, output="first")
    shutil.move("away", "private")
    from_folder = flad.extend(folder, new, output="second", data_dir="empty")
    assert from_cache["accuracy_matrix"] == from_folder["accuracy_matrix"]
    assert None not in from_cache["accuracy_matrix"][-1]
    shutil.rmtree("private")
    alone = flad.extend(folder, new, output="third", data_dir="bare")
    assert alone["untested_classes"] == 4 and alone["forgetting"] is None
    assert alone["accuracy_matrix"][-1] == [None, None, from_cache["accuracy_matrix"][-1][-1]]
    assert "partly tested" in flad.report("third").files[0].read_text()
    assert cli(capsys, "evaluate", alone["folder"], "--data-dir", "bare", "--trust-plugins")[0] == 0
    with pytest.raises(InputError, match="a drawn split might test on them"):
        flad.extend(folder, write_images("grown", "a", 12, size=8), data_dir="bare")
