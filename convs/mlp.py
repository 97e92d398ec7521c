"""A fully connected backbone."""

from itertools import pairwise

from torch import Tensor, nn

from .backbone import Backbone, BackboneSpec, register_backbone


@register_backbone("mlp")
class MLP(Backbone):
    """Linear layers of `hidden_sizes` units with ReLU, and PyTorch's default initialisation."""

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        sizes = (spec.channels * spec.height * spec.width, *spec.hidden_sizes)
        self.layers = nn.Sequential(nn.Flatten())
        for inputs, outputs in pairwise(sizes):
            self.layers.extend([nn.Linear(inputs, outputs), nn.ReLU(inplace=True)])
        self.feature_size = sizes[-1]

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)


@register_backbone("xavier_mlp")
class XavierMLP(MLP):
    """`mlp` with weights U(±√(6/(inputs + outputs))) and zero biases, as in the DER++ paper."""

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__(spec)
        for layer in self.layers:
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)
