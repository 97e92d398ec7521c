"""Spectrum and landscape figures. Each draws labelled measurements on shared axes."""

import math
from typing import Any

import numpy as np

from ..utils.plotting import COLUMN, literal, new_figure

Labelled = list[tuple[str, dict[str, Any]]]


def spectrum_figure(measured: Labelled) -> Any:
    has = [key for key in ("density", "eigenvalues") if key in measured[0][1]]
    figure, panels = new_figure(len(has))
    for key, panel in zip(has, panels, strict=True):
        (_draw_density if key == "density" else _draw_eigenvalues)(panel, measured)
    panels[-1].legend(fontsize="small")
    return figure


def _draw_density(panel: Any, measured: Labelled) -> None:
    every = np.concatenate([found["density"]["nodes"] for _, found in measured])
    width = max(np.ptp(every), 1e-12) / 150
    grid = np.linspace(every.min() - 6 * width, every.max() + 6 * width, 1500)
    for label, found in measured:
        nodes, weights = (np.array(found["density"][key]) for key in ("nodes", "weights"))
        bumps = np.exp(-0.5 * ((grid[:, None] - nodes) / width) ** 2) / (width * math.tau**0.5)
        panel.semilogy(grid, (bumps @ weights).clip(1e-8 / width), label=literal(label), lw=1.2)
    panel.set(xlabel="Eigenvalue", ylabel="Density", title="Hessian spectrum")


def _draw_eigenvalues(panel: Any, measured: Labelled) -> None:
    for label, found in measured:
        ranks = range(1, len(found["eigenvalues"]) + 1)
        trace = f" (trace {found['trace']['value']:.4g})" if "trace" in found else ""
        values, errors = found["eigenvalues"], found["residuals"]
        panel.errorbar(ranks, values, errors, marker="o", label=literal(label) + trace)
    panel.xaxis.get_major_locator().set_params(integer=True)
    panel.set(xlabel="Rank", ylabel="Eigenvalue", title="Extreme eigenvalues")


def line_figure(measured: Labelled) -> Any:
    figure, (panel,) = new_figure()
    for label, found in measured:
        landscape = found["landscape"]
        panel.plot(landscape["axes"][0], _losses(landscape), marker=".", label=literal(label))
    panel.set(xlabel=measured[0][1]["landscape"]["labels"][0], ylabel="Loss")
    panel.legend(fontsize="small")
    return figure


def plane_figure(measured: Labelled, columns: int, surface: bool) -> Any:
    """One contour or surface panel per measurement, on one colour scale."""
    from matplotlib.colors import LogNorm

    grids = [_losses(found["landscape"]).T for _, found in measured]
    low = max(min(np.nanmin(grid) for grid in grids), 1e-8)
    high = max(max(np.nanmax(grid) for grid in grids), low * 1.001)
    scale, projection = LogNorm(low, high), {"projection": "3d"} if surface else {}
    figure, panels = new_figure(len(measured), 3.0, columns, **projection)
    figure.set_figwidth(COLUMN * columns + 0.6)
    for panel, (label, found), grid in zip(panels, measured, grids, strict=True):
        landscape = found["landscape"]
        x, y = np.meshgrid(*landscape["axes"])
        if surface:
            drawn = panel.plot_surface(x, y, grid, cmap="viridis", norm=scale)
            panel.set(zlim=(0, high))
            panel.locator_params(nbins=4)
            panel.set_box_aspect(None, zoom=0.8)  # or the axis labels are cut off
        else:
            levels = np.geomspace(low, high, 21)
            drawn = panel.contourf(x, y, grid.clip(low, high), levels, cmap="viridis", norm=scale)
            if "path" in landscape:
                panel.plot(*np.transpose(landscape["path"]), ".-", color="white", lw=1)
            panel.plot(0, 0, "*", color="red")
        across, up = landscape["labels"]
        panel.set(title=literal(label), xlabel=across, ylabel=up)
    bar = figure.colorbar(drawn, ax=figure.axes, label="Loss", format="%.3g", shrink=0.8)
    bar.set_ticks(np.geomspace(low, high, 6))
    bar.minorticks_off()
    return figure


def _losses(landscape: dict[str, Any]) -> np.ndarray:
    return np.array(landscape["loss"], float)
