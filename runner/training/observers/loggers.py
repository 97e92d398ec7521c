"""TensorBoard and Weights & Biases."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from ....models.core.phase import Phase
from ....utils.errors import InputError, first_line
from ....utils.extras import import_extra
from ....utils.files import digest, without_paths
from . import Observer, View


class Logger(Observer):
    """Sends each epoch's loss and each task's accuracy somewhere, against the run's step."""

    def write(self, values: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def epoch_finished(self, view: View, phase: Phase, epoch: int, loss: float) -> None:
        terms = {f"terms/{name}": v for name, v in view.progress.current.last_terms.items()}
        values = {"train/loss": loss, "train/task": view.learner.task.index}
        self.write(values | terms, view.progress.run_steps)

    def task_finished(self, view: View, record: dict[str, Any]) -> None:
        values = {f"test/{key}": value for key, value in record.items() if isinstance(value, float)}
        self.write(values, view.progress.run_steps)


class TensorBoard(Logger):
    def __init__(self, folder: Path, config: dict[str, Any], view: View) -> None:
        writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
        # Purging drops what an interrupted run logged after its last checkpoint.
        self._writer = writer(folder / "tensorboard", purge_step=view.progress.run_steps + 1)

    def write(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases(Logger):
    def __init__(self, folder: Path, config: dict[str, Any], view: View) -> None:
        wandb = import_extra("wandb", "wandb")
        self._run = wandb.init(
            project=wandb.env.get_project() or "flad-cil",
            group=folder.parent.name,
            name=f"{folder.parent.name}/{folder.name}",
            id=digest([str(folder.resolve()), (folder / "config.json").stat().st_mtime_ns]),
            resume="allow",
            dir=folder,
            config=without_paths(config),
        )
        self._run.define_metric("*", step_metric="step")

    def write(self, values: dict[str, float], step: int) -> None:
        self._run.log(values | {"step": step})

    def close(self) -> None:
        self._run.finish()


def require_login(loggers: Collection[str]) -> None:
    """Ask for a login before any work, and not when the data have been read."""
    if "wandb" not in loggers:
        return
    wandb = import_extra("wandb", "wandb")
    try:
        if wandb.setup().settings.mode in ("online", "shared", "run"):
            wandb.login()
    except wandb.Error as error:
        raise InputError(
            f"loggers: wandb says: {first_line(error)}. Run `wandb login`, or set WANDB_MODE to "
            "offline."
        ) from None


LOGGERS = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}
