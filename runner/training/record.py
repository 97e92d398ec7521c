"""A phase's entry in the results."""

from typing import Any

from ..store.progress import PhaseProgress
from .plan import PlannedPhase


def phase_record(plan: PlannedPhase, current: PhaseProgress) -> dict[str, Any]:
    """Describe a finished phase. One that took steps adds its optimizer and its passes."""
    return {
        "task": plan.task,
        "name": plan.name,
        "optimizer": None,
        "epochs": plan.schedule.epochs,
        "sharp_epochs": len(plan.sharp_epochs),
        "images": plan.images,
        "steps": plan.steps,
        "forward_passes": 0,
        "backward_passes": 0,
        "hessian_products": 0,
        "final_loss": current.last_loss if plan.steps else None,
        "seconds": round(current.seconds, 3),
        "processor_seconds": current.processor_seconds and round(current.processor_seconds, 3),
        "compiled": False,
        "cuda_graph": False,
        "shared": False,
    } | ({"final_terms": current.last_terms} if current.last_terms else {})
