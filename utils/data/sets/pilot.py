"""The data sets of LAMDA-PILOT (Sun et al., 2023), with its preprocessing for a pretrained ViT."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from ..dataset import Part, Resizable, Shape, Split, register_dataset
from ..decoding import pixel_checksum
from ..image_files import ImageFiles, InputFormat, as_file
from .cifar import CIFAR100
from .folder import LaidOutFolders
from .lists import Listing


class PilotImages(Resizable):
    """A random resized crop and a flip, or else the centre; pixels from 0 to 1, unnormalised."""

    defaults = {"mean": [0.0] * 3, "std": [1.0] * 3}
    defaults |= {"crop_padding": 0, "flip": True, "brightness": 0.0}

    def input_format(self, root: Path) -> InputFormat:
        side = self.image_size or 224
        return InputFormat(
            side, side, zoom=256 / 224, resized_crop=True, least_area=0.05, bicubic=True
        )


class WithVariants(PilotImages):
    """One of the two data sets that some methods' code frames in a way of its own."""

    other_zoom: ClassVar[float]

    preprocessing: Literal["pilot", "coda_prompt", "ranpac"] = Field(
        "pilot",
        description="Crop and resize as PILOT does for most methods, as it does for CODA-Prompt, "
        "or as RanPAC's own code does.",
    )

    def input_format(self, root: Path) -> InputFormat:
        usual = super().input_format(root)
        if self.preprocessing == "coda_prompt":
            return replace(usual, zoom=self.other_zoom, least_area=0.08, bicubic=False)
        return replace(usual, zoom=self.other_zoom) if self.preprocessing == "ranpac" else usual


@register_dataset("cifar224")
class CIFAR224(WithVariants, CIFAR100):
    """CIFAR-100, enlarged to 224×224 batch by batch, as in PILOT."""

    other_zoom: ClassVar[float] = 1.0

    def shape(self, root: Path) -> Shape:
        side = self.image_size or 224
        return super().shape(root)._replace(height=side, width=side)

    def load(self, root: Path, part: Part) -> Split:
        pixels, labels = super().load(root, part)
        assert not isinstance(pixels, ImageFiles)
        files = [as_file(image) for image in pixels]
        return Split(ImageFiles(files, self.input_format(root), pixel_checksum(pixels)), labels)


class PilotFolders(PilotImages, LaidOutFolders):
    """A split that PILOT's authors made, and give out as an archive of train/ and test/."""

    origin = (
        "Expected train/CLASS/* and test/CLASS/* in {}. This data set is not downloaded for you: "
        "unpack there the archive that the README of github.com/LAMDA-CL/LAMDA-PILOT links to"
    )

    def input_format(self, root: Path) -> InputFormat:
        return replace(super().input_format(root), as_stored=True)

    def listing(self, root: Path) -> Listing:
        # torchvision's order, which matters to a method that votes over each test batch.
        return {
            part: {name: sorted(files) for name, files in classes.items()}
            for part, classes in super().listing(root).items()
        }


@register_dataset("imagenetr")
class ImageNetR(WithVariants, PilotFolders):
    """PILOT's split of ImageNet-R: renditions of 200 ImageNet classes."""

    folder, classes, images_per_class = "imagenet-r", 200, 120
    other_zoom: ClassVar[float] = 256 / 224


@register_dataset("imageneta")
class ImageNetA(PilotFolders):
    """PILOT's split of ImageNet-A: hard photographs of 200 ImageNet classes."""

    folder, classes, images_per_class = "imagenet-a", 200, 30


@register_dataset("cub")
class CUB(PilotFolders):
    """PILOT's split of CUB-200: 200 species of birds."""

    folder, classes, images_per_class = "cub", 200, 47


@register_dataset("objectnet")
class ObjectNet(PilotFolders):
    """PILOT's 200 classes of ObjectNet: household objects in unusual poses."""

    folder, classes, images_per_class = "objectnet", 200, 130


@register_dataset("omnibenchmark")
class OmniBenchmark(PilotFolders):
    """PILOT's 300 classes of OmniBenchmark, from many realms."""

    folder, classes, images_per_class = "omnibenchmark", 300, 300


@register_dataset("vtab")
class VTAB(PilotFolders):
    """PILOT's 50 classes of VTAB, from five domains."""

    folder, classes, images_per_class = "vtab-cil/vtab", 50, 36
    task_defaults = {"shuffle": False}  # Each domain's classes stay together, as in the papers.
