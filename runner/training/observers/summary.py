"""Saying what a run will really do: its device, its classes and its memory."""

from typing import Any

import torch

from ....convs.pretrained import PREFIX, own_input_size
from ....models.core.exemplars import ExemplarLearner
from ....models.core.phase import Phase
from ....utils.data import Task
from ....utils.distributed import process_group
from ....utils.logs import log
from ...config import Config
from ..device.setup import device_name
from ..plan import PlannedPhase
from . import Observer, View

#: A longer list of tasks or classes is cut short at the start. Each task logs all of its own.
_SHOWN = 10


class RunSummary(Observer):
    def __init__(self, config: Config, view: View, device: torch.device) -> None:
        self._announced = -1
        threads = f", {torch.get_num_threads()} thread(s)" if device.type == "cpu" else ""
        log.info("Device: %s (%s%s)", device, device_name(device), threads)
        if process_group().world_size > 1:
            log.info("Processes: %d, which share each batch", process_group().world_size)
        settings, input_format = config.settings, view.scenario.layout.input_format
        sizes = f"{input_format.width}×{input_format.height} pixels"
        if settings.convnet_type.startswith(PREFIX):
            side = settings.timm_input_size or own_input_size(settings.convnet_type)
            sizes += f", which the backbone takes at {side}×{side} (timm_input_size)"
        log.info("Images: %s", sizes)
        tasks = view.scenario.layout.tasks
        if domains := view.scenario.content.facts.get("domain_names"):
            log.info("Domains: %s", ", ".join(domains))
        shown = " | ".join(_classes(task, _SHOWN) for task in tasks[:_SHOWN])
        more = " | …" if len(tasks) > _SHOWN else ""
        log.info(f"Classes of the {len(tasks)} task(s): {shown}{more}")
        log.info("Memory: %s", view.learner.describe_memory())

    def phase_started(self, view: View, phase: Phase, plan: PlannedPhase) -> None:
        if plan.task != self._announced:
            self._announced = plan.task
            log.debug("Classes of task %d: %s", plan.task, _classes(view.learner.task))

    def task_finished(self, view: View, record: dict[str, Any]) -> None:
        learner = view.learner
        if isinstance(learner, ExemplarLearner) and learner.exemplars:
            sizes = [*map(len, learner.exemplars)]
            task, most = learner.task.index, max(learner.exemplar_quota(len(sizes)), *sizes)
            log.info("Memory after task %d: %d images, up to %d a class", task, sum(sizes), most)


def _classes(task: Task, limit: int | None = None) -> str:
    rest = len(task.names[limit:]) if limit else 0
    return ", ".join(task.names[:limit]) + (f" and {rest} more" if rest else "")
