"""Published figures beside a run's own, so that a run that is off shows it early."""

from typing import Any

from ....utils.logs import log
from ...config import Config
from ...published.figures import CLASSIFIERS, bundled
from ...published.matching import Setting, counterparts
from . import Observer, View

#: Beyond this many times its tolerance from every source, a figure is worth a warning.
_FAR = 1.5


class PublishedCurves(Observer):
    def __init__(self, config: Config) -> None:
        self._config = config

    def task_finished(self, view: View, record: dict[str, Any]) -> None:
        config, task = self._config, view.learner.task.index
        classes = [each.total for each in view.scenario.layout.tasks]
        images = view.progress.phases[0]["images"] if view.progress.phases else 0
        setting = Setting(config.values(), config.identity(), [config.seed], classes, images)
        matches = counterparts(setting, (row for row in bundled() if len(row.curve) > task))
        alike = [match.row for match in matches if not match.departures]
        for classifier, prefix in CLASSIFIERS.items():
            key = f"{prefix}top1"
            rows = [row for row in alike if (row.classifier or "head") == classifier]
            if not rows or record.get(key) is None:
                continue
            theirs = ", ".join(f"{row.curve[task]:.2f} ({row.source})" for row in rows)
            line = f"Task {task}: {key} {record[key]:.2f} here; published {theirs}"
            if all(abs(record[key] - row.curve[task]) > _FAR * row.tolerance for row in rows):
                log.warning("%s. Repeats of a published run are seldom so far apart.", line)
            else:
                log.info("%s", line)
