"""Interference-free low-rank adaptation."""

from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from ..convs.vit import TokenViT
from . import Batch, Fit, Network, Phase, TaskData, new_class_cross_entropy, register_learner
from .coda_prompt import CodaSchedule
from .core.pretrained import PretrainedLearner, TaskHeads
from .parts.exact import exact_product
from .parts.low_rank import LowRankViT
from .parts.reference_keys import without_keys
from .parts.subspace import extended, leading_directions
from .parts.two_cosines import TwoCosines


@register_learner("inflora")
class InfLoRA(PretrainedLearner):
    """Low-rank updates that cannot touch earlier tasks' inputs (Liang and Li, CVPR 2024).

    Keys and values get ΔW = Σ_j B_j·A_j. With S the mean of u·uᵀ over a block's input tokens, the
    rows of A_t are the leading left singular vectors of S − Q·Qᵀ·S, over √3. Only B_t and the new
    head learn, by CE(z[K:], y − K). Then Q grows until it holds a share ε of ‖S‖².
    """

    class Options(TwoCosines):
        defaults = {"init_lr": 5e-4, "lrate": 5e-4, "init_weight_decay": 0.0, "weight_decay": 0.0}

        rank: PositiveInt = Field(10, le=1024, description="Rows of each task's A.")
        first_share: float = Field(0.95, gt=0, le=1, description="ε in task 0; the authors' lamb.")
        last_share: float = Field(1.0, gt=0, le=1, description="Where ε heads; the authors' lame.")

    default_backbone = "timm:vit_base_patch16_224.augreg_in21k"
    optimizer_defaults = {"base": "adam"}
    trial_keys = PretrainedLearner.trial_keys | {"rank": 2, "init_epoch": 200, "epochs": 200}
    cflat_phases = ("initial", "main")
    reference_key = "net_type"

    #: Each block's Q.
    bases: list[Tensor]

    @classmethod
    def translate_reference(cls, values: dict[str, Any]) -> dict[str, Any]:
        if cls.reference_key not in values:
            return values
        unread = "EPSILON", "init_lr_decay", "lrate_decay", "total_sessions", "data_path"
        fixed = {"net_type": "sip", "optim": "adam", "embd_dim": 768, "num_heads": 12}
        values = without_keys(values, *unread, fixed=fixed)
        section = dict(values.pop("optimizer", {}))  # Here, lamb is not C-Flat's.
        shares = {"first_share": section.pop("lamb", 0.95), "last_share": values.pop("lame", 1.0)}
        implied = {"preprocessing": "coda_prompt", "timm_normalize": False, "precision": "fp32"}
        implied |= {"timm_resize": "bilinear"} | ({"optimizer": section} if section else {})
        enlarged = {"dataset": "cifar224"} if values.get("dataset") == "cifar100" else {}
        return implied | shares | values | enlarged

    @property
    def adapted(self) -> LowRankViT:
        assert isinstance(self.network.backbone, LowRankViT)
        return self.network.backbone

    def before_task(self) -> None:
        if self.task.index == 0:
            vit = TokenViT(self.frozen_backbone())
            self.network = Network(LowRankViT(vit, ["keys", "values"]), TaskHeads())
            self.bases = [torch.zeros(vit.feature_size, 0).double() for _ in range(vit.depth)]
        for factors in self.adapted.by_site().values():
            factors.add_task(self.options.rank)
        self.network.head.add(self.adapted.feature_size, self.task.new, std=None)

    def phases(self) -> list[Phase | Fit]:
        heads: Any = self.network.head[-1:] if self.task.first_taught else self.network.head
        trained = [
            *(factors.up for factors in self.adapted.by_site().values()),
            *heads.parameters(),
        ]
        learning = Phase(
            "main" if self.task.index else "initial",
            self.options.schedule(self.task.index, CodaSchedule),
            self.network,
            self.loss,
            groups=[{"params": trained}],
        )
        return [Phase.fit("directions", self.choose), learning, Phase.fit("memory", self.protect)]

    def loss(self, batch: Batch) -> Tensor:
        return new_class_cross_entropy(self.network(batch.images).logits, batch.labels, self.task)

    def choose(self, data: TaskData) -> None:
        factors = self.adapted.by_site()
        for block, (moment, basis) in enumerate(zip(self.moments(data), self.bases, strict=True)):
            rows = leading_directions(moment, basis)[0].T[: self.options.rank]
            for name in ("keys", "values"):
                down = factors[f"blocks.{block}.attn.{name}"].down.zero_()
                down[: len(rows)] = rows / 3**0.5

    def protect(self, data: TaskData) -> None:
        first, last = self.options.first_share, self.options.last_share
        share = first + (last - first) * self.task.index / self.task.planned_tasks
        self.bases = [
            extended(*pair, share) for pair in zip(self.bases, self.moments(data), strict=True)
        ]

    def moments(self, data: TaskData) -> Tensor:
        """Return each block's S, over one augmented pass."""
        vit, width = self.adapted.vit, self.adapted.feature_size
        sums = torch.zeros(vit.depth, width, width, dtype=torch.float64, device=self.device)

        def reader(block: int) -> Any:
            def read(inputs: Tensor, outputs: Tensor) -> Tensor:
                tokens = inputs.flatten(0, 1).to(torch.get_default_dtype())
                sums[block] += exact_product(tokens.T, tokens) / inputs.shape[1]
                return outputs

            return read

        readers = {f"blocks.{block}.attn.qkv": reader(block) for block in range(vit.depth)}
        for batch in data.new.training_batches(self.options.batch_size):
            vit.tokens(batch.images, self.adapted.inserts() | readers)
        return sums / len(data.new)
