"""Feature translation for incremental learning."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from ..convs import Backbone
from . import (
    CosineOptions,
    Epochs,
    Learner,
    Network,
    Phase,
    TaskData,
    by_class,
    cosines,
    features_of,
    register_learner,
)
from .parts.class_statistics import ClassStatistics


class SupportVectorHead(nn.Linear):
    """One linear SVM for each class against the rest, on features of unit length."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(F.normalize(features, dim=1))

    def fit(self, features: Tensor, labels: Tensor) -> None:
        from sklearn.svm import LinearSVC  # It is slow to load, and few runs need it.

        self.bias.fill_(-torch.inf)  # Any class without images is never the answer.
        self.bias[labels] = 0
        if len(classes := labels.unique()) == 1:
            return
        svm = LinearSVC(dual="auto", random_state=42)
        svm.fit(F.normalize(features, dim=1).cpu().numpy(), labels.cpu().numpy())
        # Two classes share one SVM, which scores the second.
        scored = classes[-len(svm.coef_) :]
        self.weight[scored] = self.weight.new_tensor(svm.coef_)
        self.bias[scored] = self.bias.new_tensor(svm.intercept_)


@register_learner("fetril")
class FeTrIL(Learner):
    """A frozen backbone, and a head that also learns made-up features (Petit et al., WACV 2023).

    An old class c borrows the features f of the new class n whose prototype is the most similar to
    its own, and moves them into its own place: f − μ_n + μ_c.
    """

    class Options(CosineOptions):
        defaults = {"lr": 0.05}

        strong_augmentation: bool = Field(True, description="AutoAugment and Cutout in task 0.")
        epochs: Epochs = Field(50, description="Epochs of the head in later tasks.")
        svm: bool = Field(False, description="Also fit a linear SVM, and report it as svm_top1.")

    trial_keys = {"epochs": 200, "strong_augmentation": False}
    listed_under = "a frozen backbone"

    statistics: ClassStatistics
    #: The features of the task's images, kept until it ends.
    features: Tensor | None

    def before_task(self) -> None:
        super().before_task()
        width, self.features = self.network.backbone.feature_size, None
        if self.task.index == 0:
            self.statistics = ClassStatistics(width, 0)
        self.statistics = self.statistics.grown(self.task.total)
        if self.options.svm:
            self.svm = SupportVectorHead(width, self.task.total)

    def phases(self) -> list[Phase]:
        if self.task.index:
            schedule = self.options.cosine(self.options.epochs)
            return [Phase("main", schedule, self.network.head, features=self.training_features)]
        added = ("autoaugment", "cutout") if self.options.strong_augmentation else ()
        return [replace(self.usual_phase(), augmentations=added)]

    def expected_images(self, task_sizes: Sequence[int]) -> int:
        return sum(task_sizes)

    def new_features(self, data: TaskData) -> Tensor:
        if self.features is None:
            self.features = features_of(self.network.backbone, data.new)
        return self.features

    def training_features(self, data: TaskData) -> tuple[Tensor, Tensor]:
        """Return the new images' features, then each old class's borrowed ones, with labels."""
        real = by_class(self.new_features(data), data.new.labels)
        lenders = list(real.values())
        centres = torch.stack([rows.mean(0) for rows in lenders])
        old = self.statistics.means[: self.task.known]
        nearest = cosines(old, centres).argmax(1).tolist()
        borrowed = [(c, lenders[n] - centres[n] + old[c]) for c, n in enumerate(nearest)]
        groups = [*real.items(), *borrowed]
        labels = torch.cat([torch.full((len(rows),), label) for label, rows in groups])
        return torch.cat([rows for _, rows in groups]), labels

    def after_task(self, data: TaskData) -> None:
        if self.options.svm:
            self.svm.fit(*self.training_features(data))
        self.statistics.add(self.new_features(data), data.new.labels)
        self.features = None

    def other_networks(self) -> dict[str, nn.Module]:
        return {"svm": Network(self.network.backbone, self.svm)} if self.options.svm else {}

    def feature_parts(self) -> list[Backbone]:
        return [self.network.backbone]
