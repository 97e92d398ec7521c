"""ImageNet (Deng et al., 2009), its 100-class subset, and Tiny-ImageNet (Stanford CS231n)."""

from pathlib import Path
from typing import ClassVar

from ...errors import InputError
from ..dataset import Resizable, Shape, register_dataset
from ..image_files import InputFormat
from .download import Remote, download_folder
from .folder import ImageFolders, LaidOutFolders
from .layouts import list_classes
from .lists import Listing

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


@register_dataset("imagenet1000")
class ImageNet1000(ImageNet100):
    """ImageNet from train/ and val/, streamed at 224×224."""

    defaults = {"brightness": 63 / 255}
    folder, classes = "imagenet1000", 1000
