import flad


@flad.register_learner("halved")
class Halved(flad.ExemplarLearner):
    def loss(self, batch):
        return super().loss(batch) * 0.5
