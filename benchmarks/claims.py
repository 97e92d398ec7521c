"""The FLAD paper's claims, each as one difference that is positive if the claim holds."""

from studies import gap, pooled_gap, row

from flad.analysis.metrics import Spread
from flad.runner.report import statistics

RULES, MINI, FULL = "noisy_mnist/rules", "table1_mini", "full_size"


def verdict(difference: Spread | None) -> str:
    if difference is None:
        return "not run"
    if not statistics.is_resolved(difference):
        return "not resolved"
    return "supported" if difference.mean > 0 else "not supported"


def _methods(claim: str, one: str, other: str) -> list[tuple[str, str, Spread | None]]:
    return [
        (claim, f"MNIST: {one} − {other}", gap(row(RULES, one), row(RULES, other))),
        (claim, f"Small CIFAR-100: {one} − {other}", pooled_gap(MINI, one, other)),
    ]


def _at_full_size(claim: str, words: str, one: str, other: str) -> tuple[str, str, Spread | None]:
    return claim, f"Full size: {words}", gap(row(FULL, one), row(FULL, other))


def claims() -> list[tuple[str, str, Spread | None]]:
    """Return each claim, what is subtracted from what, and the difference."""
    terms, flatness = "noisy_mnist/decomposition", "noisy_mnist/flatness"
    return [
        *_methods("Better than SGD", "FLAD", "SGD"),
        _at_full_size(
            "Better than SGD", "FLAD − SGD, 20 epochs each", "flad-20-epochs", "sgd-20-epochs"
        ),
        *_methods("Better than C-Flat", "FLAD", "C-Flat"),
        *(
            (
                "Decomposition helps",
                f"MNIST, {term}: with − without",
                gap(row(terms, term, "noise"), row(terms, term, "batch")),
            )
            for term in ("zeroth order", "first order")
        ),
        *_methods("A fifth of the epochs gives a gain", "FLAD, first fifth", "SGD"),
        *_methods("A fifth of the epochs suffices", "FLAD, first fifth", "FLAD"),
        _at_full_size(
            "20 epochs of FLAD beat a full schedule",
            "FLAD, 20 epochs − SGD, 170 epochs",
            "flad-20-epochs",
            "table1",
        ),
        *(
            (
                "Flatter minima",
                f"MNIST, {title.lower()}: SGD − FLAD",
                gap(row(flatness, "SGD"), row(flatness, "FLAD"), title),
            )
            for title in ("Top eigenvalue", "Trace")
        ),
    ]
