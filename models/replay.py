"""Replay."""

from . import ExemplarLearner, MemoryOptions, StandardOptions, register_learner


@register_learner("replay")
class Replay(ExemplarLearner):
    """Rehearsal: L = CE(z, y) over the new images and the herded exemplars."""

    class Options(StandardOptions, MemoryOptions):
        defaults = {"epochs": 70, "milestones": [30, 50]}
        cflat_defaults = {"epochs": 170, "milestones": [80, 120, 150]}
