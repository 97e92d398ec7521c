"""A plugin with a backbone of three small layers, which has all that any learner asks for."""

import flad
from flad.convs.layers import ConvNorm


@flad.register_backbone("mini")
def mini(spec):
    stages = [ConvNorm(4, 4, 3), ConvNorm(4, 8, 3, stride=2)]
    return flad.StagedBackbone(ConvNorm(spec.channels, 4, 3, stride=2), stages, 8)
