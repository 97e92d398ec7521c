"""Define a learner and run it from Python."""

from torch.nn import functional as F

import flad


@flad.register_learner("smooth_replay")
class SmoothReplay(flad.ExemplarLearner):
    class Options(flad.ExemplarLearner.Options):
        smoothing: float = 0.1

    def loss(self, batch):
        logits = self.network(batch.images).logits
        return F.cross_entropy(logits, batch.labels, label_smoothing=self.options.smoothing)


changes = {"model_name": "smooth_replay", "optimizer.name": "sam", "epoch_scale": 0.02}
results = flad.run("exps/quickstart.json", changes, quiet=True)
print(f"Results are in {results['folder']}. Final accuracy: {results['acc']}")
