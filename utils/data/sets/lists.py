"""Splits that text files give, one image to a line."""

import re
from pathlib import Path

from ...errors import InputError
from ...logs import tell_of_input
from ...spreadsheet import read_lines
from ..dataset import Part
from ..listing import plain_name, some, visible_entries
from .list_file import listed_images

Listing = dict[Part, dict[str, list[str]]]  # split → class → files
Entries = list[tuple[Path, str]]  # each image, and its label if it has one
_LIST = re.compile(
    r"(train|test|val)(?:ing|id|idation)?(?:_?list|_?labels|_?\d+)?\.(?:txt|csv|tsv|lst)"
)
_IGNORE = 'To go by the folders alone, rename the lists, or set "layout": "folders".'


def listed_splits(folder: Path, complete: bool = True) -> Listing | None:
    """Read train.txt with test.txt or val.txt, or CUB-200's lists, if the folder has them."""
    if (folder / "train_test_split.txt").is_file() and (folder / "images.txt").is_file():
        tell_of_input(f"Taking the split of {folder} from its train_test_split.txt.")
        return _by_class(folder, _as_in_cub(folder), complete)
    files: dict[str, Path] = {}
    for path in list_files(folder):
        part = re.split("(train|test|val)", path.name.lower())[1]
        if files.setdefault(part, path) != path:
            raise InputError(f"{folder} has both {files[part].name} and {path.name}. {_IGNORE}")
    if not files:
        return None
    if "train" not in files or len(files) < 2:
        raise InputError(
            f"{folder} has {some(path.name for path in files.values())}, but a split needs a list "
            f"of training images and one of test images, such as train.txt and test.txt. {_IGNORE}"
        )
    train, test = files["train"], files.get("test") or files["val"]
    tell_of_input(f"Taking the split of {folder} from its {train.name} and {test.name}.")
    try:
        return read_lists(train, test, complete)
    except InputError as error:
        raise InputError(f"{error} {_IGNORE}") from None


def list_files(folder: Path) -> list[Path]:
    entries = (entry for entry in visible_entries(folder) if _LIST.fullmatch(entry.name.lower()))
    return [Path(entry.path) for entry in entries if entry.is_file()]


def read_lists(train: Path, test: Path, complete: bool = True) -> Listing:
    """Unless it must be `complete`, a class may be in only one of the lists."""
    parts: dict[Part, Entries] = {"train": _entries(train), "test": _entries(test)}
    return _by_class(train.parent, parts, complete)


def _entries(path: Path) -> Entries:
    folder, split = path.parent, re.split(r"[_\d]", path.stem)[0]
    homes = [folder, folder / "images", folder / path.stem, folder / split, folder.parent]
    return list(listed_images(path, homes))


def _as_in_cub(folder: Path) -> dict[Part, Entries]:
    def table(name: str) -> dict[str, str]:
        return {cells[0]: " ".join(cells[1:]) for _, cells in read_lines(folder / name, " ")}

    parts: dict[Part, Entries] = {"train": [], "test": []}
    trains = table("train_test_split.txt")
    for number, name in table("images.txt").items():
        if trains.get(number) not in ("0", "1"):
            raise InputError(f"{folder / 'train_test_split.txt'} has no 0 or 1 for image {number}.")
        parts["train" if trains[number] == "1" else "test"].append((folder / "images" / name, ""))
    return parts


def _by_class(folder: Path, parts: dict[Part, Entries], complete: bool) -> Listing:
    """A class is named by its label, or by its folder where the labels only number the folders."""
    entries = [entry for part in parts.values() for entry in part]
    pairs = {(label, image.parent.name) for image, label in entries}
    labels, homes = (set(column) for column in zip(*pairs, strict=True))
    numbered = all(map(str.isdigit, labels)) and len(labels) == len(homes) == len(pairs)
    if "" in labels and (len(labels) > 1 or len(homes) < 2):
        raise InputError(f"In the lists of {folder}, some images have no label after their path.")
    listing: Listing = {}
    for part, images in parts.items():
        classes: dict[str, list[str]] = {}
        for image, label in images:
            name = image.parent.name if numbered or not label else label
            classes.setdefault(plain_name(name), []).append(str(image))
        listing[part] = {name: sorted(classes[name]) for name in sorted(classes)}
    if complete and (lonely := sorted(listing["train"].keys() ^ listing["test"].keys())):
        raise InputError(f"These classes are in only one list of {folder}: {some(lonely, 20)}.")
    return listing
