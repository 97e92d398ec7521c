"""Augmentation and normalisation of a whole batch, on its device."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .augmentations import augmentation_names
from .augmenting import augment

#: Uniform numbers per training image: crop row, crop column, flip, brightness.
DRAWS = 4


class Transform(nn.Module):
    """Turns uint8 pixels (n, height, width, channels) into the network's input.

    The same pixels and `draws` give the same image, in any batch and on any device. With `draws` it
    crops, flips, scales the brightness and applies the named `augmentations`, in that order.
    """

    scale: Tensor
    shift: Tensor

    def __init__(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        crop_padding: int = 0,
        flip: bool = False,
        brightness: float = 0.0,
        augmentations: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.crop_padding, self.flip, self.brightness = crop_padding, flip, brightness
        self.register_buffer("scale", 1 / (255 * torch.tensor(std)))
        self.register_buffer("shift", -torch.tensor(mean) / torch.tensor(std))
        self.augmentations = augmentation_names(augmentations)

    def with_augmentations(self, names: Sequence[str]) -> "Transform":
        """Return a transform that ends with these augmentations, or this one if it has them all."""
        added = augmentation_names(names)
        if set(added) <= set(self.augmentations):
            return self
        twin = copy.copy(self)
        twin.augmentations = [name for name in self.augmentations if name not in added] + added
        return twin

    def forward(self, pixels: Tensor, draws: Tensor | None = None) -> Tensor:
        values = pixels.to(self.scale.dtype) if draws is None else self.augmented(pixels, draws)
        return values.mul_(self.scale).add_(self.shift).permute(0, 3, 1, 2)

    def augmented(self, pixels: Tensor, draws: Tensor) -> Tensor:
        """Return whole numbers from 0 to 255, as floats, on the pixels' device."""
        if self.crop_padding:
            pixels = self._crop_and_flip(pixels, draws)
        elif self.flip:
            pixels = torch.where(draws[:, 2].view(-1, 1, 1, 1) < 0.5, pixels.flip(2), pixels)
        values = pixels.to(self.scale.dtype)
        if self.brightness:
            factor = 1 + self.brightness * (2 * draws[:, 3] - 1)
            # Rounded down, as Pillow did for the published numbers (before its version 13.1).
            values = values.mul_(factor.view(-1, 1, 1, 1)).floor_().clamp_max_(255)
        if self.augmentations:
            values = augment(values.byte(), draws, self.augmentations).to(values.dtype)
        return values

    def _crop_and_flip(self, pixels: Tensor, draws: Tensor) -> Tensor:
        count, height, width, _ = pixels.shape
        padding, device = self.crop_padding, pixels.device
        corner = (draws[:, :2] * (2 * padding + 1)).long()
        rows = corner[:, :1] + torch.arange(height, device=device)
        columns = corner[:, 1:] + torch.arange(width, device=device)
        if self.flip:
            columns = torch.where(draws[:, 2:3] < 0.5, columns.flip(1), columns)
        padded = F.pad(pixels, (0, 0, padding, padding, padding, padding))
        images = torch.arange(count, device=device)[:, None, None]
        places = (images * padded.shape[1] + rows[:, :, None]) * padded.shape[2] + columns[:, None]
        return padded.flatten(0, 2).index_select(0, places.flatten()).view(pixels.shape)
