"""A warning as soon as a task's training turns out dead."""

from typing import Any

from ....analysis.health import dead_tasks, describe_dead, usual_causes
from ....utils.logs import log
from . import Observer, View


class Health(Observer):
    def task_finished(self, view: View, record: dict[str, Any]) -> None:
        task = view.learner.task.index
        if sign := dead_tasks(_so_far(view)).get(task):
            causes = usual_causes(_so_far(view), task)
            log.warning("Training is dead in task %d: %s. %s", task, sign, causes)

    def results(self, view: View) -> dict[str, Any]:
        return {"dead": describe_dead(_so_far(view)) or None}


def _so_far(view: View) -> dict[str, Any]:
    records = view.progress.tasks
    curves = {key: [r.get(key) for r in records] for key in ("top1", "new_top1", "one_answer")}
    seen = [task.total for task in view.scenario.layout.tasks]
    return {
        **view.scenario.content.facts,
        **curves,
        "classes_seen": seen,
        "phases": view.progress.phases,
    }
