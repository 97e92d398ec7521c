"""ImageNet (Deng et al., 2009), its 100-class subset, and Tiny-ImageNet (Stanford CS231n)."""

from pathlib import Path
from typing import ClassVar

from pydantic import Field

from ...errors import InputError
from ..dataset import Resizable, Shape, register_dataset
from ..image_files import Framing
from .download import Remote, download_folder
from .folder import ImageFolders
from .layouts import list_classes, list_splits
from .lists import Listing
from .own import DataPath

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
        # A copy with fewer classes is used as it is.
        present = len(list((root / self.folder / "train").glob("[!._]*/")))
        side = self.image_size or 64
        return Shape(present or 200, 3, side, side, (present or 200) * 500)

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
class ImageNet100(Resizable, ImageFolders):
    """100 ImageNet classes from train/ and val/, streamed at 224×224."""

    defaults = {**_NORMALISATION, "flip": True}
    classes: ClassVar = 100

    data_path: DataPath | None = Field(
        None, description="Holds train/ and val/; null is the data folder's imagenet100 or 1000."
    )

    def shape(self, root: Path) -> Shape:
        present = len(list((self._folder(root) / "train").glob("[!._]*/")))
        if present > self.classes:
            raise InputError(f"{self._folder(root)} has {present} classes, not {self.classes}.")
        side = self.image_size or 224
        return Shape(present or self.classes, 3, side, side, (present or self.classes) * 1281)

    def framing(self, root: Path) -> Framing:
        return Framing(
            (self.image_size or 224), (self.image_size or 224), zoom=256 / 224, resized_crop=True
        )

    def fits_memory(self, root: Path) -> bool:
        return False

    def listing(self, root: Path) -> Listing:
        folder = self._folder(root)
        listing = list_splits(folder) if folder.is_dir() else None
        if listing is None:
            raise InputError(
                f"ImageNet cannot be downloaded. Put train/CLASS/* and val/CLASS/* in {folder}, "
                "or set data_path."
            )
        return listing

    def _folder(self, root: Path) -> Path:
        return Path(self.data_path) if self.data_path else root / f"imagenet{self.classes}"


@register_dataset("imagenet1000")
class ImageNet1000(ImageNet100):
    """ImageNet from train/ and val/, streamed at 224×224."""

    defaults = {"brightness": 63 / 255}
    classes: ClassVar = 1000
