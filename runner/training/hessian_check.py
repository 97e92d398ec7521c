"""Finding out before training whether a backbone has the second derivatives that a run needs."""

import re

import torch

from ...convs import BACKBONES, Backbone
from ...optimizers import Derivatives, NoSecondDerivative, ParameterSpace, twice_differentiable
from ...utils.data.image_files import InputFormat
from ...utils.errors import InputError
from ...utils.registry import is_built_in
from ...utils.seeding import private_randomness
from ..config import Config
from .plan import PlannedPhase, new_learner


def require_hessian_products(
    config: Config, plan: list[PlannedPhase], input_format: InputFormat, device: torch.device
) -> None:
    """Try a Hessian product of an untrained backbone, if the run will take any."""
    in_steps = config.optimizer.rule.passes.hessian_products and any(p.sharp_steps for p in plan)
    if not in_steps and not config.settings.track_flatness:
        return
    if _is_built_in(config.settings.convnet_type):
        return
    with private_randomness(device):
        backbone = new_learner(config, input_format, pretrained=False).new_backbone()
        try:
            _try_product(backbone.to(device), input_format, device)
        except NoSecondDerivative as error:
            user = config.optimizer.options.name if in_steps else "track_flatness"
            raise InputError(
                f"{user} takes Hessian products, which {config.settings.convnet_type} does not "
                f"have: {error}. Choose another backbone, or a rule without them, such as sam."
            ) from None


def _is_built_in(name: str) -> bool:
    """The toolbox's own backbones are tested for this. So is timm's plain ViT, but no other."""
    plain_vit = re.match(r"timm:vit_(tiny|small|base|large)_patch\d+_\d+(\.|$)", name)
    return bool(plain_vit) or (name in BACKBONES and is_built_in(BACKBONES[name]))


def _try_product(backbone: Backbone, input_format: InputFormat, device: torch.device) -> None:
    if parameters := [p for p in backbone.parameters() if p.requires_grad]:
        images = torch.randn(
            2, input_format.channels, input_format.height, input_format.width, device=device
        )
        with torch.enable_grad(), twice_differentiable():
            features = backbone.train()(images)
            if features.requires_grad:
                found = Derivatives(features.square().sum(), ParameterSpace(parameters), True)
                found.require_exact()
                found.hessian_product(found.gradient)
