"""The config keys that belong to no one learner, optimizer or data set."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, field_validator

from ...analysis.options import TrackingOptions
from ...utils import files
from ...utils.options import Options, Recipe, Stem

Seed = Annotated[int, Field(ge=0, lt=2**32)]
Steps = Annotated[int, Field(ge=1, le=10**9)]
Width = Annotated[int, Field(ge=1, le=10**7)]


class StepEvaluation(Options):
    """Test accuracy during training, measured before a step."""

    every: PositiveInt = Field(1, description="Evaluate every n steps of a task.")
    dense_steps: int = Field(0, ge=0, description="Also at each of a task's first n steps.")
    samples: PositiveInt | None = Field(2048, description="Test images per task; null is all.")
    resample: bool = Field(False, description="Draw those images anew each time.")
    tasks: Literal["seen", "first"] = Field("seen", description="Test on all so far, or the first.")

    def switched_off(self) -> dict[str, str]:
        reasons = {"resample": "step_eval.samples is null"} if self.samples is None else {}
        return reasons | ({"dense_steps": "step_eval.every is 1"} if self.every == 1 else {})


class Settings(Options):
    """Keys that shape a result."""

    former_defaults = {"timm_resize": "bilinear"}

    model_name: str = Field(description="The learner.")
    dataset: str = Field(description="The data set.")
    recipe: Recipe = Field("pycil", description="Whose defaults count where the references differ.")
    prefix: str = Field("", description="A label that starts the run folder's name.")
    seed: Seed | list[Seed] = Field(1993, description="Seed of the class order; a run for each.")
    train_seed: Seed | None = Field(None, description="Seed of training; null is `seed`.")
    convnet_type: str = Field("", description="The backbone; by default the learner's usual one.")
    stem: Stem = Field("auto", description="A ResNet's first layers; auto is 7x7 from 128 pixels.")
    hidden_sizes: list[Width] = Field([400, 400], description="Layer widths of `mlp`.")
    pretrained: bool | Annotated[str, Field(min_length=1)] = Field(
        True,
        description="Load a timm backbone's published weights, or those in a file, or a ViT of the "
        "transformers library from a folder or the hub.",
    )
    pretrained_hash: str | None = Field(
        None,
        pattern="^[0-9a-f]{16}$",
        description="The first 16 digits of that file's SHA-256; null computes them.",
    )
    pretrained_entry: str | None = Field(
        None,
        description="The part of that file to load, as model or teacher.backbone; null finds it.",
    )
    timm_input_size: int | None = Field(
        None, ge=8, le=2048, description="Side of a timm backbone's input; null is its own."
    )
    timm_resize: Literal["auto", "bilinear", "published"] = Field(
        "auto",
        description="How images reach that size: resized and cropped as for the weights' published "
        "accuracy, or stretched. auto is the former, but crops nothing twice.",
    )
    timm_normalize: bool = Field(
        True, description="Normalise images as a timm backbone expects; false gives it 0 to 1."
    )
    freeze_backbone: bool = Field(False, description="Train the head alone.")
    memory_bytes: PositiveInt | None = Field(
        None, description="A budget for backbones and exemplars together, in place of their number."
    )
    epoch_scale: float = Field(1.0, gt=0, le=1000, description="Scale every phase and milestone.")
    steps: Steps | dict[str, Steps] | None = Field(
        None, description="Length in steps of every phase, or of phases by name."
    )
    single_pass: bool = Field(
        False, description="Show each image once, with every schedule spread over those steps."
    )
    anytime_every: PositiveInt | None = Field(
        None,
        description="Images between the tests of a single pass; null is 1,000, or a tenth of the "
        "first task if that is less.",
    )
    label_smoothing: float = Field(
        0.0, ge=0, lt=1, description="Share of each label that is spread over all classes."
    )
    sampler: Literal["shuffle", "balanced"] = Field(
        "shuffle", description="balanced draws every class equally often, with replacement."
    )
    accumulate: int = Field(
        1, ge=1, description="Split each step's batch into this many micro-batches, to save memory."
    )
    processes: int = Field(1, ge=1, description="Cut each batch as so many processes would.")
    precision: Literal["fp32", "tf32", "bf16"] = Field(
        "tf32", description="Arithmetic of convolutions and matrix products; tf32 is fp32 on a CPU."
    )
    bf16_inference: bool = Field(
        False, description="Take a frozen backbone's passes in bf16; by default, if `precision` is."
    )
    compile: bool | Literal["auto"] = Field(
        "auto", description="Use compiled kernels; auto does in phases long enough to repay it."
    )
    eval_every: PositiveInt | None = Field(None, description="Record test accuracy every n epochs.")
    step_eval: StepEvaluation | None = Field(None, description="Measure the stability gap.")
    track_flatness: TrackingOptions | None = Field(None, description="Measure flatness meanwhile.")
    snapshot_every: PositiveInt | None = Field(None, description="Keep the weights every n epochs.")

    def switched_off(self) -> dict[str, str]:
        if self.single_pass:
            return {"epoch_scale": "single_pass is true"}
        return {"anytime_every": "single_pass is false"}

    @field_validator("prefix")
    @classmethod
    def _stays_in_the_output_folder(cls, prefix: str) -> str:
        if re.search(r"[/\\\x00-\x1f]|^\.", prefix) or len(prefix.encode()) > 100:
            raise ValueError(
                "must be a label of up to 100 bytes, without / or \\ or a leading dot."
            )
        if files.WINDOWS and (forbidden := re.search(r'[<>:"|?*]', prefix)):
            raise ValueError(f"Windows allows no {forbidden[0]} in the name of a folder.")
        return prefix

    @field_validator("seed")
    @classmethod
    def _distinct(cls, seed: int | list[int]) -> int | list[int]:
        if isinstance(seed, list) and (not seed or len(set(seed)) < len(seed)):
            raise ValueError("must list at least one seed, and none twice.")
        return seed


class Machine(Options):
    """Keys about where and how a run executes. Changing them does not make it another run."""

    device: str | int | list[str | int] = Field(
        "auto", description='"auto", "cpu" (or -1), "cuda:N", or a list of GPU numbers.'
    )
    threads: int | None = Field(None, ge=1, le=1024, description="CPU threads; null is torch's.")
    num_workers: int | None = Field(
        None,
        ge=0,
        le=256,
        description="Processes that decode and augment; null takes the spare cores.",
    )
    cuda_graph: bool = Field(True, description="Replay each step on a GPU as one CUDA graph.")
    deterministic: bool = Field(
        False,
        description="On a GPU, use only repeatable kernels, which can be slower.",
    )
    checkpoint_seconds: float = Field(60, ge=0, description="Least time between saves in a task.")
    keep_checkpoints: Literal["all", "last"] = Field(
        "all", description="Keep the weights after every task, or only after the latest."
    )
    loggers: list[Literal["tensorboard", "wandb"]] = Field([], description="Where else to log.")
    plugins: list[str] = Field([], description="Python files that register learners and the like.")
    continues: str | None = Field(None, description="The run that `extend` goes on from.")

    @field_validator("device")
    @classmethod
    def _names_a_device(cls, device: Any) -> Any:
        parsed_device(device)
        return device


def parsed_device(setting: Any) -> tuple[str, list[int]]:
    """Return "auto", "cpu" or "cuda", and the numbers of the GPUs that the setting lists."""
    names = [str(entry).lower() for entry in (setting if isinstance(setting, list) else [setting])]
    if not names or not all(re.fullmatch(r"auto|cpu|-1|\d+|cuda(:\d+)?", name) for name in names):
        raise ValueError(f'must be "auto", "cpu", "cuda:N" or GPU numbers, not {setting!r}.')
    numbers = (name.removeprefix("cuda:") for name in names)
    listed = [] if names[0] in ("auto", "cuda") else [int(n) for n in numbers if n.isdecimal()]
    return {"auto": "auto", "cpu": "cpu", "-1": "cpu"}.get(names[0], "cuda"), listed
