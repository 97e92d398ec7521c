"""DER."""

from . import ExpandingLearner, register_learner


@register_learner("der")
class DER(ExpandingLearner):
    """A whole new backbone for each task, beside the frozen old ones (Yan et al., CVPR 2021).

    L = CE(z, y) + CE(z_aux, y_aux), followed by weight alignment.
    """
