"""Real domains: each task has the same classes in images of another kind."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import Field

from ...errors import InputError, letters, suggestion
from ...logs import tell_of_input
from ..dataset import Content, Domain, Part, Shape, SourceFile, register_dataset
from ..image_files import ImageFiles
from ..listing import plain_name, some, visible_entries
from ..tasks import held_out
from .folder import Folder, given_splits
from .layouts import list_classes, require_plain_classes, subfolders
from .lists import Listing, read_lists

Places = dict[str, tuple[Path, ...]]


class _Image(NamedTuple):
    path: str
    name: str
    task: int
    #: None if that is still to be drawn.
    tested: bool | None


def find_domains(folder: Path) -> Places:
    """Return each domain's two lists, or else its folder. Names count upwards: s2 before s10."""
    files = {entry.name: Path(entry.path) for entry in visible_entries(folder)}
    found: Places = {}
    for name, path in files.items():
        if listed := re.fullmatch(r"(.+)_(?:train|test)(\.txt|\.csv)", name):
            pair = [f"{listed[1]}_{part}{listed[2]}" for part in ("train", "test")]
            if missing := [file for file in pair if file not in files]:
                raise InputError(f"{folder} has {path.name}, but no {missing[0]}.")
            found[plain_name(listed[1])] = tuple(files[file] for file in pair)
    found = found or {plain_name(path.name): (path,) for path in subfolders(folder)}
    padded = {name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name) for name in found}
    return {name: found[name] for name in sorted(found, key=padded.__getitem__)}


@register_dataset("domains")
class Domains(Folder):
    """The user's domains: DOMAIN/CLASS/*, DOMAIN/train/ with test/, or DOMAIN_train.txt lists."""

    domain_order: list[str] | None = Field(
        None, min_length=1, description="The domains to learn, in order; null is all, by name."
    )
    test_domains: list[str] = Field(
        [], description="Domains that are never learned, and make up the whole test set."
    )
    pooled: bool = Field(
        False, description="Mix the domains, and learn class by class. A split of classes sets it."
    )

    @property
    def has_domains(self) -> bool:  # type: ignore[override]
        return not self.pooled

    @property
    def has_fixed_test_set(self) -> bool:
        return bool(self.test_domains)

    def place(self, root: Path) -> Path:
        return Path(self.data_path)

    @cached_property
    def _found(self) -> dict[Path, tuple[list[str], list[_Image]]]:
        return {}

    def _images(self, root: Path) -> tuple[list[str], list[_Image]]:
        """Return the tasks' names, and all images. Those of the `test_domains` count as task 0."""
        if (folder := self.place(root)) in self._found:
            return self._found[folder]
        places, images = find_domains(folder), list[_Image]()
        learned, tested = self._chosen(folder, places)
        for domain in learned + tested:
            listing = self._list(places[domain], self.layout == "auto")
            own = [*self._sided(listing, learned.index(domain) if domain in learned else None)]
            names = dict.fromkeys(image.name for image in own)
            if images and not any(image.name in names for image in images):
                raise InputError(
                    f"The domain {domain} in {folder} shares no class with {learned[0]}: it has "
                    f"{some(names)}. Classes are matched by name, as in DOMAIN/CLASS/*."
                )
            images += own
        if self.layout == "auto":
            require_plain_classes(dict.fromkeys(image.name for image in images))
        return self._found.setdefault(folder, (learned, images))

    def _sided(self, listing: Listing, task: int | None) -> Iterator[_Image]:
        sides: dict[Part, bool | None]
        if task is None:
            sides = {"test" if "test" in listing else "train": True}
        elif self.test_domains:
            sides = {"train": False}
        else:
            sides = {"train": False, "test": True} if "test" in listing else {"train": None}
        for part, side in sides.items():
            for name, files in listing[part].items():
                yield from (_Image(file, name, task or 0, side) for file in files)

    def _chosen(self, folder: Path, places: Places) -> tuple[list[str], list[str]]:
        """Return the domains to learn, and those to test on alone."""
        if self.layout == "auto" and {"train", "test"} <= {name.lower() for name in places}:
            raise InputError(
                f"{folder} has train/ and test/, which are no domains. Lay it out as "
                "DOMAIN/train/CLASS/* and DOMAIN/test/CLASS/*."
            )
        spellings = {letters(name): name for name in places}

        def spelled(names: list[str]) -> list[str]:
            """Copies of a data set differ in such things as Real World and Real_World."""
            return [
                n if n in places else spellings.get(letters(n), n) for n in map(plain_name, names)
            ]

        tested = spelled(self.test_domains)
        learned = spelled(self.domain_order or [name for name in places if name not in tested])
        for name in (named := learned + tested):
            key = "test_domains" if name in tested else "domain_order"
            if name not in places:
                hint = suggestion(name, places) or f"It has: {some(places, 20)}."
                raise InputError(f"{key}: {folder} has no domain {name!r}. {hint}")
            if named.count(name) > 1:
                raise InputError(
                    f"{key}: {name!r} is named twice. A domain is learned once, or tested on."
                )
        if not learned:
            raise InputError(f"{folder} must hold a folder of classes for each domain to learn.")
        return learned, tested

    @staticmethod
    def _list(place: tuple[Path, ...], careful: bool) -> Listing:
        if len(place) == 2:
            return read_lists(*place, complete=False)
        split = given_splits(place[0], careful, complete=False)
        return split or {"train": list_classes(place[0], look_like_classes=careful)}

    def class_names(self, root: Path) -> list[str]:
        return sorted({image.name for image in self._images(root)[1]})

    def domains(self, root: Path) -> list[Domain]:
        (learned, images), names = self._images(root), self.class_names(root)
        taught = {(image.task, image.name) for image in images if not image.tested}
        return [
            Domain(domain, {number for number, name in enumerate(names) if (task, name) in taught})
            for task, domain in enumerate(learned)
        ]

    def shape(self, root: Path) -> Shape:
        learned, images = self._images(root)
        shares = {False: 1.0, None: 1 - self.test_fraction, True: 0.0}
        tasks = 1 if self.pooled else len(learned)
        usual = round(sum(shares[image.tested] for image in images) / tasks)
        return Shape(len(self.class_names(root)), 3, self.image_size, self.image_size, usual)

    def source_files(self, root: Path) -> list[SourceFile]:
        return [SourceFile(image.path, image[1:]) for image in self._images(root)[1]]

    def read(self, root: Path) -> Content:
        paths, names, origins, sides = map(np.array, zip(*self._images(root)[1], strict=True))
        labels = np.searchsorted(self.class_names(root), names)

        def split(images: np.ndarray | ImageFiles) -> np.ndarray:
            tested, drawn = sides.astype(bool), np.flatnonzero([side is None for side in sides])
            cells = (origins * len(labels) + labels)[drawn]
            groups = [drawn[cells == cell] for cell in np.unique(cells)]
            if not groups:
                self.note_given_split()
                return tested
            seeds, identities = [(self.split_seed,)] * len(groups), self.identities(images)
            for rows, held in zip(
                groups, held_out(groups, self.test_fraction, seeds, identities), strict=True
            ):
                tested[rows] = held
            tell_of_input(
                f"Of the {len(drawn):,} images in domains without a test split, "
                f"{tested[drawn].sum():,} are drawn for testing (test_fraction, split_seed)."
            )
            return tested

        content, tested = self.decode(root, paths.tolist(), labels, split)
        for task, domain in enumerate(self.domains(root)):
            trained = {*labels[(origins == task) & ~tested].tolist()}
            if lost := [self.class_names(root)[c] for c in sorted({*domain.classes} - trained)]:
                raise InputError(
                    f"In {domain.name}, all images of {some(lost)} are copies of test images."
                )
            if not (self.test_domains or tested[origins == task].any()):
                raise InputError(
                    f"The domain {domain.name} has too few images to train and test on."
                )
        return content._replace(origins=(origins[~tested], origins[tested]))
