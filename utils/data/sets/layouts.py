"""Telling the splits and the classes of a folder of images from its subfolders."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ...errors import InputError
from ...logs import warn_of_input
from ..listing import (
    Skipped,
    announced,
    find_images,
    is_folder,
    plain_name,
    skip_file,
    some,
    visible_entries,
)
from .lists import Listing

#: The words for the training images, then those for the test images in order of preference.
_TRAIN = ("train", "training")
_TEST = ("test", "val", "valid", "validation", "testing", "eval", "evaluation", "dev", "holdout")
_SPLIT_WORD = re.compile("|".join(sorted((*_TRAIN, *_TEST), key=len, reverse=True)))
_AS_THEY_ARE = 'If they are the classes, set "layout": "folders".'
_FILLERS = re.compile(r"data|set|images?|imgs?|split|[\W_]")


def list_classes(
    folder: Path, skipped: Skipped | None = None, look_like_classes: bool = False
) -> dict[str, list[str]]:
    """Return the images of each class folder, by the class's name."""
    if look_like_classes:
        _require_no_other_layout(folder)
    classes: dict[str, list[str]] = {}
    with announced(skipped) as skipped:
        for path in subfolders(folder, skipped):
            if (name := plain_name(path.name)) in classes:
                warn_of_input(f"{folder} has {name!r} in two Unicode spellings, as one class.")
            classes.setdefault(name, []).extend(find_images(path, skipped=skipped))
    if not classes:
        raise InputError(f"{folder} must hold one folder of images per class.")
    if empty := [name for name, files in classes.items() if not files]:
        raise InputError(f"These classes in {folder} have no images: {', '.join(empty)}.")
    return dict(sorted(classes.items()))


def require_plain_classes(names: Iterable[str], known: Iterable[str] = ()) -> None:
    """Refuse names that are probably one class, spelled in two ways."""

    def letters(name: str) -> str:
        return re.sub(r"(?<=\D)[\s_-]+(?=\D)", "", name.strip().casefold())

    spellings = {letters(name): name for name in known}
    for name in names:
        if (twin := spellings.setdefault(letters(name), name)) != name:
            raise InputError(
                f"{twin!r} and {name!r} look like one class. If so, give them one name. "
                + _AS_THEY_ARE
            )


def list_splits(folder: Path, complete: bool = True, careful: bool = False) -> Listing | None:
    """List train/ with test/ or val/, or return None if the folder is not laid out that way."""
    found = _split_folders(folder)
    if found is None:
        return None
    train, tests = _unwrapped(found[0]), [_unwrapped(path) for path in found[1]]
    # A competition's test folder has no labels, or one folder such as "unknown" in their place.
    labelled = [path for path in tests if _names(path) & _names(train)]
    test = next(iter(labelled or [path for path in tests if _names(path)]), None)
    if test is None:
        raise InputError(
            f"{folder} has {found[0].name}/ but no test/ or val/ with class folders. "
            f"To split it by test_fraction, set data_path to {train}."
        )
    with announced() as skipped:
        listing: Listing = {
            "train": list_classes(train, skipped, look_like_classes=careful),
            "test": list_classes(test, skipped),
        }
        used = [path.relative_to(folder).parts[0] for path in (train, test)]
        if others := [str(p) for p in subfolders(folder, skipped) if p.name not in used]:
            skipped[f"folders beside {used[0]}/ (training) and {used[1]}/ (testing)"] = others
    if complete and (lonely := sorted(listing["train"].keys() ^ listing["test"].keys())):
        raise InputError(
            f"These classes are in only one of {train} and {test}: {some(lonely, 20)}."
        )
    return listing


def subfolders(folder: Path, skipped: Skipped | None = None) -> list[Path]:
    folders = []
    for entry in visible_entries(folder, skipped):
        if is_folder(entry):
            folders.append(Path(entry.path))
        elif skipped is not None:
            skip_file(entry, skipped)
    return folders


def _names(folder: Path) -> set[str]:
    return {plain_name(path.name) for path in subfolders(folder)}


def _split_name(name: str) -> tuple[str, str]:
    """Return the split's word and the rest that matters: ("train", "seg") for seg_train_set."""
    word = _SPLIT_WORD.search(name := name.lower())
    return (word[0], _FILLERS.sub("", name.replace(word[0], "", 1))) if word else ("", name)


def _split_folders(folder: Path) -> tuple[Path, list[Path]] | None:
    """Return the training folder, and the folders that could go with it for testing."""
    named = {path: _split_name(path.name) for path in subfolders(folder)}

    def called(words: tuple[str, ...]) -> list[Path]:
        paths = [path for path, (word, _) in named.items() if word in words]
        return sorted(paths, key=lambda p: (p.name.lower() not in words, words.index(named[p][0])))

    # Without class folders inside, "train" is a class, as in CIFAR-100.
    for train in filter(_names, called(_TRAIN)):
        tests = [path for path in called(_TEST) if named[path][1] == named[train][1]]
        if tests or train.name.lower() == "train":
            return train, tests
    return None


def _unwrapped(split: Path) -> Path:
    """Step into train/train/, which unzipping often makes."""
    inner = subfolders(split)
    doubled = len(inner) == 1 and inner[0].name.lower() == split.name.lower()
    return inner[0] if doubled and _names(inner[0]) else split


def _require_no_other_layout(folder: Path) -> None:
    """Refuse subfolders that are about to become the classes, and look like something else."""
    outer = {path: _split_name(path.name) for path in subfolders(folder)}
    names = some(path.name for path in outer)
    kinds: dict[str, set[bool]] = {}
    for word, rest in outer.values():
        if word:
            kinds.setdefault(re.sub(r"\d+k?", "", rest), set()).add(word in _TRAIN)
    if {True, False} in kinds.values():
        raise InputError(
            f"The folders {names} in {folder} look like splits, but the training images are not in "
            f"class folders. Lay them out as train/CLASS/* and test/CLASS/*. {_AS_THEY_ARE}"
        )
    counts = Counter(name for path in outer for name in _names(path))
    inner = {name for name, count in counts.items() if count >= min(2, len(outer))}
    inner.update(*(_names(path) for path, (word, rest) in outer.items() if word and not rest))
    if len(inner) > 1:
        raise InputError(
            f"The folders {names} in {folder} have the subfolders {some(sorted(inner))}, which may "
            "be the real classes or splits. Set data_path to a folder laid out as CLASS/*, or as "
            f"train/CLASS/* and test/CLASS/*. {_AS_THEY_ARE}"
        )
