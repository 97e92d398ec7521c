"""ImageNet (Deng et al., 2009), its 100-class subset, and Tiny-ImageNet (Stanford CS231n)."""

from functools import cached_property
from pathlib import Path
from typing import ClassVar

from ...errors import InputError
from ...logs import tell_of_input
from ...spreadsheet import read_lines
from ..dataset import Resizable, Shape, register_dataset
from ..image_files import InputFormat
from ..listing import find_images
from .download import Remote, download_folder
from .folder import ImageFolders, LaidOutFolders
from .layouts import list_classes, subfolders
from .lists import Listing, read_lists

_NORMALISATION = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@register_dataset("tinyimagenet")
class TinyImageNet(Resizable, ImageFolders):
    """Tiny-ImageNet at its native 64×64, tested on its validation images."""

    defaults = {**_NORMALISATION, "crop_padding": 8, "flip": True}
    remote: ClassVar = Remote(
        "https://cs231n.stanford.edu/tiny-imagenet-200.zip", "90528d7ca1a48142e341f4ef8d21d0de"
    )
    folder: ClassVar = "tiny-imagenet-200"

    def shape(self, root: Path) -> Shape:
        present = len(list((root / self.folder / "train").glob("[!._]*/")))
        side = self.image_size or 64
        return Shape(present or 200, 3, side, side, (present or 200) * 500)

    def missing_classes(self, root: Path) -> int:
        return max(0, 200 - self.shape(root).classes)

    def download(self, root: Path) -> None:
        download_folder(self.remote, root / self.folder)

    def listing(self, root: Path) -> Listing:
        train, val = list_classes(root / self.folder / "train"), root / self.folder / "val"
        test: dict[str, list[str]] = {name: [] for name in train}
        try:
            for line in sorted((val / "val_annotations.txt").read_text("utf-8-sig").splitlines()):
                if line.strip():
                    file, name, *_ = line.split()
                    test[name].append(str(val / "images" / Path(file).name))
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"Cannot use {val / 'val_annotations.txt'}: {error!r}.") from None
        return {"train": train, "test": test}


@register_dataset("imagenet100")
class ImageNet100(LaidOutFolders):
    """100 ImageNet classes from train/ and val/, streamed at 224×224."""

    defaults = {**_NORMALISATION, "flip": True}
    folder, classes, images_per_class = "imagenet100", 100, 1281
    origin = "ImageNet cannot be downloaded. Put train/CLASS/* and val/CLASS/* in {}"

    def input_format(self, root: Path) -> InputFormat:
        side = self.image_size or 224
        return InputFormat(side, side, zoom=256 / 224, resized_crop=True)

    def place(self, root: Path) -> Path:
        given = super().place(root)
        inner = (given / path for path in ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC"))
        return next(filter(Path.is_dir, inner), given)

    @cached_property
    def _listed(self) -> dict[Path, Listing | None]:
        return {}

    def _from_lists(self, root: Path) -> Listing | None:
        """Lists serve where the folders alone do not give this data set."""
        if (folder := self.place(root)) not in self._listed:
            whole = super().classes_at_hand(root) == self.classes and any(folder.glob("val/*/"))
            self._listed[folder] = None if whole else _listed_split(folder, self.classes)
        return self._listed[folder]

    def classes_at_hand(self, root: Path) -> int:
        listed = self._from_lists(root)
        return len(listed["train"]) if listed else super().classes_at_hand(root)

    def listing(self, root: Path) -> Listing:
        if listed := self._from_lists(root):
            return listed
        folder = self.place(root)
        packed = [tar for tar in folder.glob("train/n*.tar") if not tar.with_suffix("").exists()]
        if packed and self.classes_at_hand(root) < self.classes:
            raise InputError(
                f"{len(packed)} classes in {folder / 'train'} are still archives. Unpack each into "
                f"a folder of its name, such as {packed[0].name} into {packed[0].stem}/."
            )
        if not (folder / "val").is_dir() or subfolders(folder / "val"):
            return super().listing(root)
        train, names = list_classes(folder / "train"), _validation_classes(folder)
        test: dict[str, list[str]] = {name: [] for name in train}
        for file in find_images(folder / "val"):
            if (name := names.get(Path(file).stem)) is None:
                raise InputError(f"ImageNet's labels have none for {file}.")
            test.get(name, []).append(file)  # A copy may have some of the classes only.
        return {"train": train, "test": test}


def _listed_split(folder: Path, classes: int) -> Listing | None:
    for ending in (f"_{classes}.txt", ".txt", ".csv"):
        train, val = (folder / f"{part}{ending}" for part in ("train", "val"))
        if train.is_file() and val.is_file():
            tell_of_input(f"Taking the split of {folder} from its {train.name} and {val.name}.")
            listing = read_lists(train, val)
            # The order of the classes is that of their folders, also if val/ is flat.
            homes = {Path(files[0]).parent.name: name for name, files in listing["train"].items()}
            if len(homes) < len(listing["train"]):
                return listing
            return {p: {h: own[homes[h]] for h in sorted(homes)} for p, own in listing.items()}
    return None


def _validation_classes(folder: Path) -> dict[str, str]:
    """Return each validation image's class, from Kaggle's table or the publisher's devkit."""
    for top in (folder, *folder.resolve().parents[:3]):
        if (table := top / "LOC_val_solution.csv").is_file():
            return {cells[0]: cells[-1].partition(" ")[0] for _, cells in read_lines(table, ",")}
        if (kit := top / "ILSVRC2012_devkit_t12" / "data").is_dir():
            from scipy.io import loadmat

            synsets = loadmat(kit / "meta.mat", squeeze_me=True)["synsets"]
            names = dict(zip(map(str, synsets["ILSVRC2012_ID"]), synsets["WNID"], strict=True))
            lines = read_lines(kit / "ILSVRC2012_validation_ground_truth.txt", " ")
            return {f"ILSVRC2012_val_{number:08}": names[cells[0]] for number, cells in lines}
    raise InputError(
        f"{folder / 'val'} has no class folders, so it needs its labels beside it: the folder "
        "ILSVRC2012_devkit_t12, or Kaggle's LOC_val_solution.csv."
    )


@register_dataset("imagenet1000")
class ImageNet1000(ImageNet100):
    """ImageNet from train/ and val/, streamed at 224×224."""

    defaults = {"brightness": 63 / 255}
    folder, classes = "imagenet1000", 1000
