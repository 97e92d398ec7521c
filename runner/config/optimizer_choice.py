"""The `optimizer` section of a config: which rule runs, and when."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import nn

from ...convs import Backbone
from ...models.core.phase import Schedule
from ...optimizers import BASES, RULES, USUAL_BASES, Rule, RuleOptimizer
from ...optimizers.bases import base_arguments
from ...utils.errors import InputError, UnknownKeyError, letters, suggestion
from ...utils.options import identifying_values, parse
from ...utils.registry import canonical_name
from .optimizer_options import PLAIN, WHEN_KEYS, OptimizerOptions

_BASE_KEYS = {"sgd": {"momentum", "nesterov"}, "adam": {"betas", "eps"}, "adamw": {"betas", "eps"}}


def chosen_names(
    section: Mapping[str, Any], defaults: Mapping[str, Any], inherited: Collection[str] = ()
) -> tuple[str, str]:
    """Return the rule's name and the base's. "plain" names the learner's own base alone."""
    given_base = section.get("base", defaults.get("base", "sgd"))
    base = canonical_name("optimizer.base", given_base, BASES)
    name = section.get("name", defaults.get("base", "sgd"))
    if letters(str(name)) == PLAIN and PLAIN not in RULES:
        return base, base
    name = canonical_name("optimizer", name, RULES)
    if name not in BASES:
        return name, base
    if base != name and "base" in section and "base" not in inherited:
        raise InputError(f"optimizer.base: {name} is itself a base and cannot run over {base}.")
    return name, name


@dataclass(frozen=True)
class OptimizerChoice:
    options: OptimizerOptions
    rule: Rule

    @classmethod
    def parse(
        cls,
        section: Mapping[str, Any],
        defaults: Mapping[str, Any] = {},
        inherited: Collection[str] = (),
    ) -> "OptimizerChoice":
        """Check the section. An `inherited` key may be another rule's, and is then left out."""
        name, base = chosen_names(section, defaults, inherited)
        section = {**section, "name": name, "base": base}
        rule_keys = RULES[name].model_fields.keys()
        valid = rule_keys | (OptimizerOptions.model_fields.keys() - _other_bases_keys(base))
        others = _other_bases_keys(base).union(*(rule.model_fields for rule in RULES.values()))
        excused = others.intersection(inherited)
        if unknown := [key for key in section if key not in valid | excused]:
            hint = suggestion(unknown[0], valid) or f"Choose from: {', '.join(sorted(valid))}."
            if unknown[0] in base_arguments(base):
                hint = f"Write optimizer.base_options.{unknown[0]}."
            raise UnknownKeyError(
                f"optimizer.{unknown[0]}: unknown key for {name} over {base}. {hint}",
                [f"optimizer.{unknown[0]}"],
            )
        if section.get("order") == "base_first" and "transition" not in section:
            raise InputError('optimizer.transition: must be given with order "base_first".')
        values = {key: value for key, value in {**defaults, **section}.items() if key in valid}
        if "weight_decay" not in base_arguments(base):
            values["weight_decay"] = values.get("weight_decay") or 0.0
        own = {key: values.pop(key) for key in rule_keys if key in values}
        options = parse(OptimizerOptions, values, prefix="optimizer.")
        if options.nesterov and not options.momentum:
            raise InputError("optimizer.nesterov: needs a momentum above 0.")
        if RULES[name].follows_momentum and not options.momentum:
            raise InputError(f"optimizer.momentum: {name} needs a momentum above 0.")
        choice = cls(options, parse(RULES[name], own, prefix="optimizer."))
        if not choice.is_fused:
            choice._try_base()
        return choice

    def _try_base(self) -> None:
        """Let the base itself check its arguments."""
        base, arguments = self.options.base, base_arguments(self.options.base)
        for key in self.options.base_options:
            if key in ("lr", "weight_decay", *_BASE_KEYS.get(base, ())):
                raise InputError(f"optimizer.base_options.{key}: write optimizer.{key}.")
            if key not in arguments:
                hint = suggestion(key, arguments) or f"It has: {', '.join(arguments)}."
                raise InputError(f"optimizer.base_options.{key}: {base} has no such key. {hint}")
        if self.options.weight_decay and "weight_decay" not in arguments:
            raise InputError(f"optimizer.weight_decay: {base} has no weight decay.")
        model = nn.ParameterList([torch.zeros(1, 1)])
        self.build(model, [{"params": [*model]}], Schedule(1, 0.1, 0.0, 1))

    @property
    def is_fused(self) -> bool:
        """Whether the base is one that a GPU runs fused, and can replay in a CUDA graph."""
        return self.options.base in USUAL_BASES and not self.options.base_options

    @property
    def is_plain(self) -> bool:
        return self.options.name in BASES

    def values(self) -> dict[str, Any]:
        idle = _other_bases_keys(self.options.base)
        idle |= set() if self.options.base_options else {"base_options"}
        shared = self.options.model_dump(mode="json", exclude=idle)
        return shared | self.rule.model_dump(mode="json")

    def changed(self) -> dict[str, Any]:
        """The keys that differ from their defaults and have an effect."""
        if self.is_plain:
            return {"name": self.options.name} | self.base_settings()
        return identifying_values(self.options) | identifying_values(self.rule)

    def base_settings(self) -> dict[str, Any]:
        """The changed keys that also shape plain steps."""
        changed = identifying_values(self.options)
        return {key: changed[key] for key in changed if key not in {"name", *WHEN_KEYS}}

    def adjust(self, schedule: Schedule) -> Schedule:
        changes = self.options.model_dump(include={"lr", "weight_decay"}, exclude_none=True)
        if self.options.warmup_epochs:
            changes["warmup"] = self.options.warmup_epochs
        if self.options.lr_schedule != "learner":
            # A subclass would keep to its own curve.
            schedule = Schedule(**{f.name: getattr(schedule, f.name) for f in fields(Schedule)})
            changes |= {"shape": self.options.lr_schedule, "milestones": ()}
        if self.options.lr_schedule == "cosine":
            changes |= {"cosine_epochs": None, "min_lr": 0.0}
        return replace(schedule, **changes)

    def applies(self, task: int, phase: str) -> bool:
        phases = self.options.apply_to
        chosen = phase in phases if isinstance(phases, list) else phases == "all" or task > 0
        return chosen and not self.is_plain

    def window(self, task: int, phase: str) -> tuple[float, float]:
        """The shares of a phase between which the rule runs."""
        if not self.applies(task, phase):
            return 0, 0
        switch = self.options.transition
        return (0, switch) if self.options.order == "sharp_first" else (switch, 1)

    def rho_factor(self, epoch: float) -> float:
        return float((epoch + 1) ** -0.25) if self.options.rho_schedule == "fourth_root" else 1.0

    def build(
        self, model: nn.Module, groups: list[dict[str, Any]], schedule: Schedule
    ) -> RuleOptimizer:
        base, device = self.options.base, groups[0]["params"][0].device
        fused = self.is_fused and device.type == "cuda"
        settings = self.options.model_dump(include=_BASE_KEYS.get(base, set()))
        if self.options.backbone_lr_scale != 1:
            groups = _backbone_apart(model, groups, schedule.lr, self.options.backbone_lr_scale)
        for group in groups:
            group["initial_lr"] = group.setdefault("lr", schedule.lr)
            if fused:
                # A captured step reads its rate from this tensor.
                group["lr"] = torch.tensor(group["lr"], device=device)
        if fused:
            settings |= {"fused": True} | ({} if base == "sgd" else {"capturable": True})
        elif self.is_fused:
            settings["foreach"] = True
        if "weight_decay" in base_arguments(base):
            settings["weight_decay"] = schedule.weight_decay
        try:
            optimizer = BASES[base](groups, lr=schedule.lr, **settings, **self.options.base_options)
            if fused and settings.get("momentum"):
                optimizer.register_step_pre_hook(_start_all_momenta)
            return RuleOptimizer(self.rule, model, optimizer)
        except (TypeError, ValueError) as error:
            raise InputError(f"optimizer.base: with {base}, {error}") from None


def _start_all_momenta(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Fused SGD fails if one parameter gets its first gradient later than the others."""
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if optimizer.state[parameter].get("momentum_buffer") is None:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _backbone_apart(
    model: nn.Module, groups: list[dict[str, Any]], lr: float, scale: float
) -> list[dict[str, Any]]:
    """Split each group in two, and scale the rate of the part that lies in a backbone."""
    inside = {p for m in model.modules() if isinstance(m, Backbone) for p in m.parameters()}
    halves = [
        group
        | {"params": [p for p in group["params"] if (p in inside) == scaled]}
        | {"lr": group.get("lr", lr) * (scale if scaled else 1)}
        for group in groups
        for scaled in (True, False)
    ]
    return [half for half in halves if half["params"]]


def _other_bases_keys(base: str) -> set[str]:
    return set().union(*_BASE_KEYS.values()) - _BASE_KEYS.get(base, set())
