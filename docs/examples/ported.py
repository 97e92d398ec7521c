"""A learner in PyCIL's style, with its own network and an auxiliary head, as a plugin."""

import torch
from pydantic import Field
from torch import nn
from torch.nn import functional as F

from flad import ExemplarLearner, distillation, register_backbone, register_learner


class SmallNet(nn.Module):
    """A file from PyCIL's convs/ needs no change."""

    def __init__(self, channels):
        super().__init__()
        self.out_dim = 32
        self.stage_1 = nn.Sequential(nn.Conv2d(channels, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        self.stage_2 = nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU())

    def forward(self, x):
        x_1 = self.stage_1(x)
        x_2 = self.stage_2(x_1)
        return {"fmaps": [x_1, x_2], "features": x_2.mean((2, 3))}


@register_backbone("small_net")  # was a branch of get_convnet
def small_net(spec):
    return SmallNet(spec.channels)


@register_learner("old_or_new")  # was a branch of get_model
class OldOrNew(ExemplarLearner):
    """iCaRL's loss, and an auxiliary head that tells old classes from new ones."""

    class Options(ExemplarLearner.Options):  # were module constants and args
        aux_weight: float = Field(0.5, ge=0, description="Weight of the auxiliary loss.")

    default_backbone = "small_net"
    distils = True  # was _old_network

    def new_head(self, features):  # was generate_fc
        return nn.Linear(features, self.task.total)

    def grow(self):  # was update_fc
        super().grow()
        self.aux_fc = nn.Linear(self.network.backbone.out_dim, 2)

    def constants(self, batch):
        return self.teacher(batch.images).logits

    def loss(self, batch):  # was the body of _update_representation's loop
        logits, features, _ = self.network(batch.images)
        is_new = (batch.labels >= self.task.known).to(torch.int64)
        return (
            F.cross_entropy(logits, batch.labels)
            + distillation(logits, batch.constants, temperature=2)
            + self.options.aux_weight * F.cross_entropy(self.aux_fc(features), is_new)
        )
