"""Train any model with FLAD, switch to SGD half-way, and measure the curvature."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from flad.analysis import Objective, top_eigenpairs
from flad.optimizers import create_optimizer

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
batches = list(zip(images[:1500].split(64), labels[:1500].split(64), strict=True))

model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = create_optimizer("flad", model, lr=0.1, momentum=0.9, rho=0.1)


def loss(batch):
    return F.cross_entropy(model(batch[0]), batch[1])


for epoch in range(10):
    optimizer.sharp = epoch < 5
    for batch in batches:
        optimizer.step(lambda batch=batch: loss(batch))

print("Top eigenvalues:", top_eigenpairs(Objective(model, loss, batches), k=3).values)
accuracy = (model(images[1500:]).argmax(1) == labels[1500:]).float().mean()
print(f"Final accuracy: {100 * accuracy:.1f}")
