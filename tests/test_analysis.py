"""Flatness measures against a dense float64 Hessian."""

import copy
import gc
import json
import sys
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import MINI, cli, tiny, train
from torch import nn
from torch.nn import functional as F

import flad
from flad import analysis
from flad.convs.layers import ConvNorm
from flad.utils.data.task_samples import union


class Problem:
    """A BatchNorm network with an unused parameter and unequal batches, and its Hessian."""

    def __init__(self, train_mode, keep_graphs=False):
        layers = ConvNorm(1, 3, 3), nn.AvgPool2d(2), nn.Flatten(), nn.Tanh(), nn.Linear(12, 3)
        self.model, sizes = nn.Sequential(*layers).double(), [8, 8, 8, 8, 3]
        self.model[0].norm.running_var.uniform_(0.5, 2)
        self.model[4].unused = nn.Parameter(torch.ones(2, dtype=torch.float64))
        self.batches = [(torch.randn(n, 1, 4, 4).double(), torch.randint(3, (n,))) for n in sizes]
        self.shares, self.train_mode = torch.tensor(sizes).double() / sum(sizes), train_mode
        self.objective = analysis.Objective(
            self.model,
            lambda b: F.cross_entropy(self.model(b[0]), b[1]),
            self.batches,
            None,
            train_mode,
            keep_graphs,
        )
        self.w = torch.cat([p.detach().flatten() for p in self.model.parameters()])

    @cached_property
    def hessian(self):
        return torch.autograd.functional.hessian(self.loss, self.w, vectorize=True)

    def batch_losses(self, w):
        kernel, scale, shift, weight, bias, _ = w.split([27, 3, 3, 36, 3, 2])
        norm, losses = self.model[0].norm, []
        for x, y in self.batches:
            statistics = norm.running_mean.clone(), norm.running_var.clone()
            z = F.batch_norm(
                F.conv2d(x, kernel.view(3, 1, 3, 3), padding=1),
                *statistics,
                scale,
                shift,
                self.train_mode,
            )
            losses.append(
                F.cross_entropy(
                    F.linear(F.avg_pool2d(z.relu(), 2).flatten(1).tanh(), weight.view(3, 12), bias),
                    y,
                )
            )
        return torch.stack(losses)

    def loss(self, w):
        return self.shares @ self.batch_losses(w)


@pytest.fixture(params=[(False, True), (True, False), (True, True)], ids=str)
def problem(request):
    torch.manual_seed(0)
    return Problem(*request.param)


@pytest.mark.parametrize("which", ["largest", "smallest", "magnitude"])
def test_eigenvalues(problem, which):
    exact = torch.linalg.eigvalsh(problem.hessian).tolist()
    expected = sorted(
        exact,
        key={"largest": lambda x: -x, "smallest": float, "magnitude": lambda x: -abs(x)}[which],
    )[:4]
    found = analysis.top_eigenpairs(problem.objective, 4, which, tolerance=1e-8)
    assert (
        exact[0] < 0
        and found.values == pytest.approx(expected, abs=1e-6)
        and max(found.residuals) < 1e-6
    )


def test_trace_and_density(problem):
    trace = analysis.hessian_trace(problem.objective, 60)
    off_diagonal = problem.hessian - problem.hessian.diag().diag()
    assert abs(trace.value - problem.hessian.trace()) < 3 * trace.standard_error
    assert trace.standard_error == pytest.approx(
        (2 * off_diagonal.square().sum().item() / 60) ** 0.5, rel=0.4
    )
    nodes, weights = map(np.array, analysis.spectral_density(problem.objective, steps=40, probes=1))
    exact = torch.linalg.eigvalsh(problem.hessian)
    assert weights.sum() == pytest.approx(1) and [nodes.min(), nodes.max()] == pytest.approx(
        exact[[0, -1]].tolist()
    )
    assert (np.abs(nodes - nodes.max()) < 1e-6).sum() == 1  # no false copies


def test_noise_trace(problem):
    gradients = torch.autograd.functional.jacobian(problem.batch_losses, problem.w)
    centred = gradients - problem.shares @ gradients
    covariance = centred.T @ (centred * (problem.shares / problem.shares[0])[:, None]) / 4
    exact = (problem.hessian @ covariance).trace().item()
    assert analysis.noise_trace(problem.objective).value == pytest.approx(exact)
    values, vectors = torch.linalg.eigh(problem.hessian)
    top = (values[-3:] * (vectors.T @ covariance @ vectors).diag()[-3:]).sum().item()
    pairs = analysis.top_eigenpairs(problem.objective, 3, tolerance=1e-10)
    assert analysis.noise_trace_along(problem.objective, pairs) == pytest.approx(top)


def quadratic(curvatures, start=0.0):
    model = nn.Linear(len(curvatures), 1, bias=False).double()
    model.weight.data.fill_(start)
    return analysis.Objective(
        model, lambda: (torch.tensor(curvatures) * model.weight.square()).sum() / 2
    )


def test_lanczos_stops_cleanly_on_breakdown():
    nodes, weights = analysis.spectral_density(quadratic([1.0] * 6 + [5.0] * 2), steps=50, probes=1)
    assert nodes == pytest.approx([1, 5]) and weights == pytest.approx([0.75, 0.25])
    assert analysis.spectral_density(quadratic([0.0] * 8), probes=1) == ([0], [1])
    assert analysis.top_eigenpairs(quadratic([0.0] * 8), 2).values == [0, 0]
    assert analysis.top_eigenpairs(quadratic([1.0, 3.0]), 5).values == pytest.approx([3, 1])


def test_sharpness_of_a_quadratic_minimum():
    found = analysis.sharpness(quadratic([8.0, 1.0, 0.5]), rho=0.1, steps=40)
    assert found == pytest.approx((8 * 0.1**2 / 2, 8 * 0.1), rel=1e-4)


def test_landscape_and_principal_plane(problem):
    directions = [analysis.filter_normalised_direction(problem.objective, seed) for seed in (0, 1)]
    kernel, scale = problem.objective.space.split(directions[0])[:2]
    torch.testing.assert_close(kernel.flatten(1).norm(dim=1), problem.w[:27].view(3, 9).norm(dim=1))
    assert not scale.any()
    grid = analysis.loss_landscape(problem.objective, directions, [[0, 0.5], [-1, 0, 1]])
    assert grid[0, 1] == pytest.approx(problem.loss(problem.w))
    assert grid[1, 0] == pytest.approx(
        problem.loss(problem.w + 0.5 * directions[0] - directions[1])
    )
    path = torch.randn(6, 2).double() @ torch.stack(directions)
    plane = analysis.principal_plane(path)
    torch.testing.assert_close(
        torch.tensor(plane.coordinates, dtype=torch.float64) @ plane.directions, path
    )


def test_measuring_leaves_everything_as_it_was(problem):
    model, objective = problem.model, problem.objective
    model[4].eval().bias.requires_grad_(False)
    model[4].weight.grad = torch.ones_like(model[4].weight)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    (
        analysis.hessian_trace(objective, 2),
        analysis.sharpness(objective, steps=1),
        analysis.noise_trace(objective),
    )
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (
        torch.equal(random, torch.get_rng_state()) and model[0].training and not model[4].training
    )
    assert model[4].weight.grad.eq(1).all() and model[0].conv.weight.grad is None
    assert not model[4].bias.requires_grad


def test_memory_stays_flat_over_many_products(problem):
    def live_tensors(products):
        for _ in range(products):
            problem.objective.hessian_product(problem.w)
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    with problem.objective.measuring():
        assert live_tensors(2) >= live_tensors(100)


QUICK = [
    "--top-k",
    2,
    "--set",
    "probes=2",
    "--set",
    "lanczos_steps=3",
    "--set",
    "resolution=3",
    "--set",
    "tolerance=0.3",
]


def analysis_of(results):
    return json.loads(Path(results["folder"], "analysis.json").read_text())


@pytest.mark.parametrize("learner", ["memo", "foster"])
def test_analyze_on_grown_networks(learner, capsys):
    results = train(tiny(learner, **MINI))
    code, out, _ = cli(capsys, "analyze", results["folder"], "--task", 1, *QUICK)
    (found,) = analysis_of(results)["tasks"]
    run = flad.load(results["folder"])
    batch = next(union(run.scenario().train[:2]).batches())
    loss = F.cross_entropy(run.after(1).learner.network(batch.images).logits, batch.labels).item()
    assert code == 0 and "BatchNorm in eval mode" in out
    assert found["landscape"]["loss"][1][1] == found["loss"] == pytest.approx(loss, rel=1e-5)
    assert not any("auxiliary" in name for name in found["parameter_names"])
    assert {"spectrum.png", "landscape.png", "surface.png"} <= {
        p.name for p in run.folder.path.iterdir()
    }

    options = [
        "--loss",
        "learner",
        "--data",
        "exemplars",
        "--measures",
        "noise,sharpness",
        "--landscape",
        "1d",
    ]
    assert (
        cli(capsys, "analyze", results["folder"], *options, *QUICK, "--set", "ascent_steps=1")[0]
        == 0
    )
    (own,) = analysis_of(results)["tasks"]
    assert own["images"] == 24 and "auxiliary.weight" in own["parameter_names"]
    assert not any("branches.0" in name for name in own["parameter_names"])
    assert len(list(run.folder.path.glob("analysis*.json"))) == 2


def test_several_runs_paths_tasks_and_mistakes(capsys):
    runs = [
        train(tiny(optimizer=name, snapshot_every=1, epoch_scale=0.04, max_classes=4, **MINI))
        for name in ("sgd", "sam")
    ]
    folders = [run["folder"] for run in runs]
    options = [
        "--task",
        "all",
        "--landscape",
        "path",
        "--parameters",
        "head.*",
        "--output",
        "plots",
    ]
    code, out, _ = cli(capsys, "analyze", *folders, *options, *QUICK)
    assert (
        code == 0
        and "Replay, SAM, task 1" in out
        and Path("plots/comparison-spectrum.png").exists()
    )
    first, second = analysis_of(runs[0])["tasks"]
    assert (first["parameter_count"], second["parameter_count"]) == (18, 36)
    assert len(second["landscape"]["path"]) == 4 and second["landscape"]["path"][-1] == [0, 0]
    for wrong, message in (
        (["--parameters", "haed.*"], "matches nothing"),
        (["--data", "old", "--task", 0], "no old"),
    ):
        code, _, error = cli(capsys, "analyze", folders[0], *wrong)
        assert code == 2 and message in error


@pytest.mark.xfail(sys.platform == "win32", reason="its Lanczos finds the repeated 0 less often")
def test_the_smallest_eigenvalues_of_a_head_are_found_although_they_are_zero():
    """Adding one number to all logits leaves the loss as it is."""
    folder = train(tiny(convnet_type="mlp", hidden_sizes=[32]))["folder"]
    keys = {"measures": ["eigenvalues"], "parameters": ["head.*"], "landscape": "none"}
    (top,), (low,) = (flad.analyze(folder, keys, which=which) for which in ("largest", "smallest"))
    assert max(map(abs, low["eigenvalues"])) < 0.02 * top["eigenvalues"][0]


def test_a_later_analysis_replaces_what_is_cut_or_outdated_and_obeys_its_output(caplog):
    folder = Path(train(tiny(**MINI, max_classes=10))["folder"])
    quick = {"top_k": 1, "resolution": 3, "samples": 16}
    flad.analyze(folder, quick | {"measures": [], "task": "all"})
    assert (folder / "surface.png").exists()
    (folder / "analysis.json").write_text('{"format_version": 3, "opt')
    (folder / ".analyze-files.json").unlink()
    keys = quick | {"measures": ["eigenvalues"], "landscape": "none", "task": "all"}
    for early in sorted(folder.rglob("task-[0-3].pt")):
        early.unlink()
    flad.analyze(folder, keys, output="mine")
    assert "checkpoint of task 4 only" in caplog.text
    assert [path.name for path in folder.glob("[ls]*.png")] == ["spectrum.png"]
    assert [path.read_text() for path in folder.glob("analysis-*")] == [
        '{"format_version": 3, "opt'
    ]
    assert json.loads(Path("mine/analysis.json").read_text())["tasks"][0]["task"] == 4
    assert Path("mine/spectrum.png").exists()
