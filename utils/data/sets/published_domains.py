"""DomainNet, CORe50 and Office-Home."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from ...errors import InputError
from ..dataset import Domain, Shape, register_dataset
from ..image_files import InputFormat
from .domains import Domains
from .imagenet import ImageNet100
from .own import DataPath


class PublishedDomains(Domains):
    """A published set that the user puts in place. It is streamed, and framed as ImageNet is."""

    defaults = {**ImageNet100.defaults, "image_size": 224, "crop_padding": 0, "stream": True}
    users_own = False
    folder: ClassVar[str]
    #: The top folders of its publisher's archives.
    tops: ClassVar[tuple[str, ...]] = ()
    classes: ClassVar[int]
    #: Roughly, for planning.
    images_per_domain: ClassVar[int]

    data_path: DataPath | None = Field(  # type: ignore[assignment]
        None, description="Holds the domains; null is its place in the data folder."
    )
    stream: Literal[True] = Field(True, description="Images are decoded as they are used.")

    def place(self, root: Path) -> Path:
        given = Path(self.data_path) if self.data_path else root / self.folder
        outer = [given] if self.data_path else [given, root]
        # Windows unpacks an archive into a further folder of its name.
        tops = [inner for top in self.tops for inner in (Path(top, top), top)]
        return next(filter(Path.is_dir, (o / top for o in outer for top in tops)), given)

    def require_data(self, root: Path) -> None:
        self.download(root)

    def download(self, root: Path) -> None:
        if not self.place(root).is_dir():
            raise InputError(
                f"This data set cannot be downloaded. Unpack its domains into {self.place(root)}, "
                "or set data_path."
            )
        if (found := len(self.class_names(root))) != self.classes:
            raise InputError(
                f"{self.place(root)} has {found} classes, not {self.classes}. For a part of this "
                'data set, use "dataset": "domains".'
            )

    def class_names(self, root: Path) -> list[str]:
        if self.place(root).is_dir():
            return super().class_names(root)
        return [str(number) for number in range(self.classes)]

    def domains(self, root: Path) -> list[Domain]:
        if self.place(root).is_dir():
            return super().domains(root)
        return [Domain(name, range(self.classes)) for name in self.domain_order or ["all"]]

    def shape(self, root: Path) -> Shape:
        if self.place(root).is_dir():
            return super().shape(root)
        images = self.images_per_domain * (len(self.domains(root)) if self.pooled else 1)
        return Shape(self.classes, 3, self.image_size, self.image_size, images)

    def input_format(self, root: Path) -> InputFormat:
        return replace(super().input_format(root), zoom=256 / 224, resized_crop=True)


@register_dataset("domainnet")
class DomainNet(PublishedDomains):
    """DomainNet's cleaned version (Peng et al., ICCV 2019), in the order of S-Prompts and DUCT."""

    defaults = {"domain_order": ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"]}
    folder, classes, images_per_domain = "domainnet", 345, 68_000


@register_dataset("core50")
class CORe50(PublishedDomains):
    """CORe50's 50 objects (Lomonaco and Maltoni, CoRL 2017), in the order of S-Prompts."""

    defaults = {"domain_order": [f"s{number}" for number in (11, 4, 2, 9, 1, 6, 5, 8)]}
    defaults |= {"test_domains": ["s3", "s7", "s10"]}
    folder, classes, images_per_domain = "core50", 50, 15_000
    tops = ("core50_128x128", "core50_350x350")


@register_dataset("officehome")
class OfficeHome(PublishedDomains):
    """Office-Home (Venkateswara et al., CVPR 2017) in DUCT's order, with 30% drawn for testing."""

    defaults = {"domain_order": ["Product", "Clipart", "Real World", "Art"]}
    defaults |= {"test_fraction": 0.3, "brightness": 63 / 255}
    folder, classes, images_per_domain = "officehome", 65, 2_700
    tops = ("OfficeHomeDataset_10072016",)
