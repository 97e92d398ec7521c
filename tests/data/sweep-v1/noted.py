import flad


@flad.register_learner("noted")
class Noted(flad.ExemplarLearner):
    def loss(self, batch):
        return super().loss(batch) * 0.5
