"""Saying what a run will really do: its device, its classes and its memory."""

from typing import Any

import torch

from ....convs.pretrained import PREFIX, own_input_size
from ....models import ExemplarLearner, Learner, MemoryOptions, Phase, ReservoirLearner
from ....utils.data import Task
from ....utils.logs import log
from ....utils.team import team
from ...config import Config
from ..devices import device_name
from ..plan import PlannedPhase
from . import Observer, View

#: A longer list of tasks or classes is cut short at the start. Each task logs all of its own.
_SHOWN = 10


class Briefing(Observer):
    def __init__(self, config: Config, view: View, device: torch.device) -> None:
        self._announced = -1
        threads = f", {torch.get_num_threads()} thread(s)" if device.type == "cpu" else ""
        log.info("Device: %s (%s%s)", device, device_name(device), threads)
        if team().size > 1:
            log.info("Processes: %d, which share each batch", team().size)
        settings, framing = config.settings, view.scenario.layout.framing
        sizes = f"{framing.width}×{framing.height} pixels"
        if settings.convnet_type.startswith(PREFIX):
            side = settings.timm_input_size or own_input_size(settings.convnet_type)
            sizes += f", which the backbone takes at {side}×{side} (timm_input_size)"
        log.info("Images: %s", sizes)
        tasks = view.scenario.layout.tasks
        shown = " | ".join(_classes(view, task, _SHOWN) for task in tasks[:_SHOWN])
        log.info(
            "Classes of the %d task(s): %s", len(tasks), shown + " | …" * (len(tasks) > _SHOWN)
        )
        log.info("Memory: %s", _policy(view.learner))

    def phase_started(self, view: View, phase: Phase, plan: PlannedPhase) -> None:
        if plan.task != self._announced:
            self._announced = plan.task
            log.debug("Classes of task %d: %s", plan.task, _classes(view, view.learner.task))

    def task_finished(self, view: View, record: dict[str, Any]) -> None:
        learner = view.learner
        if isinstance(learner, ExemplarLearner) and learner.exemplars:
            sizes = [*map(len, learner.exemplars)]
            key = "memory_per_class" if learner.options.fixed_memory else "memory_size"
            log.info(
                "Memory after task %d: %d images, up to %d a class%s",
                learner.task.index,
                sum(sizes),
                max(learner.exemplar_quota(len(sizes)), *sizes),
                "" if learner.describe_memory() else f" ({key})",
            )


def _classes(view: View, task: Task, limit: int | None = None) -> str:
    names = view.scenario.layout.class_names[task.known : task.total]
    rest = len(names[limit:]) if limit else 0
    new = ", ".join(names[:limit]) + (f" and {rest} more" if rest else "")
    again = "more images of known classes" if task.revisited else ""
    return ", and ".join(filter(None, [new, again])) or "the same"


def _policy(learner: Learner) -> str:
    options = learner.options
    if learner.reads_old_data:
        return "all earlier images"
    if isinstance(learner, ReservoirLearner):
        return f"a reservoir of {options.buffer_size} images (buffer_size)"
    if isinstance(learner, ExemplarLearner) and (own := learner.describe_memory()):
        return own
    if not isinstance(options, MemoryOptions):
        return "no exemplars"
    if options.fixed_memory:
        return (
            f"{options.memory_per_class} images a class (memory_per_class, as fixed_memory is on)"
        )
    return f"{options.memory_size} images shared by all classes (memory_size)"
