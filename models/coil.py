"""Co-transport."""

from typing import Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from . import (
    Batch,
    ExemplarLearner,
    Fit,
    MainOptions,
    MemoryOptions,
    Phase,
    Samples,
    ScaledCosineHead,
    StepContext,
    TaskData,
    Temperature,
    Weight,
    cosines,
    distillation,
    infer,
    named_sum,
    register_learner,
)
from .core.exemplars import class_means
from .parts.lookahead import having_seen
from .parts.reference_keys import without_keys

#: The weight of L_ot in the first epoch, and the steps after which Ŵ_old is found anew.
FIRST_WEIGHT, PERIOD = 0.001, 30
AS_IN_PYCIL = {"centres_from_exemplars": False, "always_transport_back": False}


def transport_plan(cost: Tensor, entropy: float) -> Tensor:
    """Return the plan with uniform marginals and kernel exp(−cost/entropy) (Cuturi, 2013)."""
    plan = -cost / entropy
    for _ in range(1000):
        plan = plan.log_softmax(0).log_softmax(1)
    return plan.exp() / len(plan)


@register_learner("coil")
class COIL(ExemplarLearner):
    """Carries head rows between old and new classes by optimal transport (Zhou et al., MM 2021).

    L = (1 − λ)·CE(z, y) + λ·KD(z[:K], z′) + L_ot with λ = K/C. The new rows start as Ŵ_new, carried
    from the old ones, and L_ot = 0.001·KD(z[K:], cos(f, Ŵ_new)) in the first epoch. In a later
    epoch e of E it is γ·(e/E)²·KD(cos(f, Ŵ_old), z′), with Ŵ_old carried back from the new rows.
    """

    class Options(MainOptions, MemoryOptions):
        defaults = {"epochs": 160, "milestones": [80, 120], "weight_decay": 5e-4}
        former_defaults = AS_IN_PYCIL

        T: Temperature = 2.0
        sinkhorn: PositiveFloat = Field(0.464, description="Weight of the transport's entropy.")
        norm_term: PositiveFloat = Field(3.0, description="p of the p-norm between class centres.")
        reg_term: Weight = Field(1e-3, description="Weight γ of the transport to the old classes.")
        centres_from_exemplars: bool = Field(
            True, description="Take old centres from exemplars. PyCIL reads all old images."
        )
        always_transport_back: bool = Field(
            True, description="Find Ŵ_old also when K > 2N, where PyCIL's overflows to zero."
        )

    default_backbone = "cosine_resnet32"
    distils = True
    needs_new_classes = "it transports weights between old classes and new ones"

    @classmethod
    def translate_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        return without_keys(values, "calibration_term")

    @classmethod
    def translate_reference(cls, values: dict[str, Any]) -> dict[str, Any]:
        return AS_IN_PYCIL | values

    @property
    def reads_old_data(self) -> bool:
        return not self.options.centres_from_exemplars

    def describe_memory(self) -> str:
        look = ", and one look at all earlier images in each task (centres_from_exemplars)"
        return super().describe_memory() + look * self.reads_old_data

    def new_head(self, features: int) -> nn.Module:
        return ScaledCosineHead(features, self.task.total)

    def grow(self) -> None:
        super().grow()
        rows = torch.zeros_like(self.network.head.weight)
        self.old_rows, self.new_rows = rows[: self.task.known], rows[self.task.known :]
        #: The epoch, and the stretch of it, for which `old_rows` was found.
        self.period = (0, 0)

    def phases(self) -> list[Phase | Fit]:
        schedule = self.options.main_schedule()
        if self.task.index == 0:
            return [Phase("initial", schedule, self.network)]
        main = Phase(
            "main",
            schedule,
            self.network,
            self.loss,
            lambda batch: (batch.constants, self.teacher(batch.images).logits),
            before_step=self.transport_back,
            relative_cost=4 / 3,
        )
        return [Phase.fit("transport", self.transport_forward), main] if self.task.new else [main]

    def transport(self, samples: Samples, source: slice, target: slice) -> Tensor:
        """Return ŵ_u = Σ_s Π_su·w_s/‖w_s‖, where Π is cheap between classes with near centres."""
        centres = class_means(samples, infer(self.network, samples)[1].double())
        cost = torch.cdist(centres[source], centres[target], self.options.norm_term)
        rows = F.normalize(self.network.head.weight[source])
        return (transport_plan(cost, self.options.sinkhorn).T @ rows.double()).to(rows)

    def transport_forward(self, data: TaskData) -> None:
        """Set the new rows to Ŵ_new, at the old rows' mean length."""
        old, new = slice(self.task.known), slice(self.task.known, None)
        samples = self.training_samples(data) if self.options.centres_from_exemplars else data.seen
        weight, rows = self.network.head.weight, self.transport(samples, old, new)
        self.new_rows = rows * weight[old].norm(dim=1).mean() / rows.norm(dim=1).mean()
        weight[new] = self.new_rows

    def transport_back(self, step: StepContext) -> float:
        """Keep Ŵ_old up to date, and return e/E."""
        known, period = self.task.known, (step.epoch, step.number // PERIOD)
        wanted = self.options.always_transport_back or known <= 2 * self.task.new
        if wanted and self.task.new and step.epoch and period != self.period:
            with having_seen(self.network, step.batch.images):
                samples = self.training_samples(step.data)
                self.old_rows = self.transport(samples, slice(known, None), slice(known))
            self.period = period
        return step.epoch / step.epochs

    def loss(self, batch: Batch) -> Tensor:
        (progress, old_logits), temperature = batch.constants, self.options.T
        known, share = self.task.known, self.task.old_share
        logits, features, _ = self.network(batch.images)
        if progress or not self.task.new:
            carried = distillation(cosines(features, self.old_rows), old_logits, temperature)
            transport = self.options.reg_term * progress**2 * carried
        else:
            target = cosines(features, self.new_rows)
            transport = FIRST_WEIGHT * distillation(logits[:, known:], target, temperature)
        return named_sum(
            classification=(1 - share) * F.cross_entropy(logits, batch.labels),
            distillation=share * distillation(logits, old_logits, temperature),
            transport=transport,
        )
