"""Learners that train adapters under a head of no further use, and then predict without it."""

from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from ...convs.heads import ScaledCosineHead
from ...convs.vit import AdaptedViT, TokenViT
from ...utils.data import Batch
from .network import Network
from .phase import Phase, Schedule
from .pretrained import PretrainedLearner, TuningOptions


class AdapterOptions(TuningOptions):
    defaults = {"batch_size": 48}

    ffn_num: PositiveInt = Field(64, description="Width of an adapter's hidden layer.")


class AdapterLearner(PretrainedLearner):
    """L = CE(σ·cos(f, w), y) over the task's own classes. Adapters, w and σ learn."""

    ignored_keys = (*PretrainedLearner.ignored_keys, "vpt_type", "prompt_token_num")
    trial_keys = PretrainedLearner.trial_keys | {"ffn_num": 4}
    cflat_phases = ("initial", "main")

    #: The newest adapters, under the head that trains them.
    tuning: Network

    def new_adapters(self, vit: TokenViT) -> AdaptedViT:
        adapted = AdaptedViT(vit, self.options.ffn_num)
        classes = self.task.total - self.task.first_taught
        self.tuning = Network(adapted, ScaledCosineHead(vit.feature_size, classes))
        return adapted

    def tuning_phase(self, schedule: Schedule) -> Phase:
        return Phase("main" if self.task.index else "initial", schedule, self.tuning, self.loss)

    def loss(self, batch: Batch) -> Tensor:
        labels = batch.labels - self.task.first_taught
        return F.cross_entropy(self.tuning(batch.images).logits, labels)
