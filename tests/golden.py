"""Golden numbers: a few float64 steps of every learner, rule, kind of backbone and data format.

`make revisions` records new cases. It accepts other numbers for a known case only once a part
that the case uses has a higher revision.
"""

import json
import pickle
import struct
from pathlib import Path

import numpy as np
import torch
from helpers import DATA, coloured_images, final_state, tiny, train, write_images

from flad.models import LEARNERS
from flad.runner.config.plugins import load_learners

FILE = DATA / "golden.json"
#: Float64 rounding differs between processors by about 1e-13 over these steps.
TOLERANCE = 1e-8
load_learners()
SLIPPED = ("beefiso", "bic", "coil", "er_ace", "rmm-foster", "rmm-icarl")
OPTIONS = {
    "bic": {"split_ratio": 0.34},
    "foster": {"oofc": "az", "is_teacher_wa": True, "is_student_wa": True},
    "joint": {"grow_batch": True},
    "ranpac": {"ridge": None},
}
#: The references' slips, under which these learners' first numbers were recorded.
SLIPS = {name: LEARNERS[name].Options.former_defaults for name in SLIPPED}
RULES = {
    "sgd": {"nesterov": True},
    "adam": {},
    "adamw": {},
    "sam": {"rho_schedule": "fourth_root", "lr_schedule": "inverse_sqrt"},
    "gam": {},
    "gam_accelerated": {},
    "cflat": {"transition": 0.5},
    "flad": {},
    "entropy": {"inner_steps": 3},
    "asam": {},
    "gsam": {},
    "fsam": {},
    "looksam": {"period": 3, "alpha": 0.7},
    "msam": {"rho": 0.3},
    "cflat_plus": {"level": 3.0, "midpoint": 0.0},
}
SMALL = {"convnet_type": "mlp", "hidden_sizes": [12], "max_classes": 4}
WIDE = {"max_classes": 2, "steps": 1, "batch_size": 4, "train_per_class": 2, "test_per_class": 2}
MEASURED = {"measures": ["trace", "sharpness"], "probes": 2, "ascent_steps": 2}
CASES = {
    **{
        f"learner {name}": tiny(name, **OPTIONS.get(name, {}), **SLIPS.get(name, {}))
        for name in sorted(LEARNERS)
    },
    **{f"mended {name}": tiny(name, **OPTIONS.get(name, {})) for name in SLIPS},
    **{
        f"rule {name}": tiny(max_classes=4, optimizer={"name": name, "lr": 0.02} | options)
        for name, options in RULES.items()
    },
    "period": tiny(**SMALL, optimizer={"name": "flad", "period": 3}),
    "average": tiny("wa", max_classes=4, optimizer={"average_decay": 0.5}),
    "size and noise": tiny(**SMALL, image_size=6, label_noise=0.3),
    "common keys": tiny(
        **SMALL,
        label_smoothing=0.1,
        sampler="balanced",
        exemplar_selection="random",
        optimizer={"clip_norm": 0.5, "warmup_epochs": 80, "lr_schedule": "cosine"},
    ),
    "shares": tiny(max_classes=4, accumulate=2, optimizer={"name": "flad", "lr": 0.02}),
    "long tail": tiny(**SMALL, imbalance_factor=0.3, shots=5, augmentations=["cutout"]),
    "recipe cflat": tiny("wa", **SMALL, recipe="cflat", optimizer="cflat"),
    "backbone resnet18": tiny("finetune", **WIDE, convnet_type="resnet18", stem="7x7"),
    "backbone preact_resnet18": tiny("finetune", **WIDE, convnet_type="preact_resnet18"),
    "data cifar10": tiny(**SMALL, dataset="cifar10"),
    "data mnist": tiny(**SMALL, dataset="mnist", val_fraction=0.25),
    "data rotated_digits": tiny(**SMALL, dataset="rotated_digits", increment=10),
    "data permuted_mnist": tiny(**SMALL, dataset="permuted_mnist", increment=10),
    "data folder": tiny(**SMALL, dataset="folder", data_path="own", image_size=8, flip=True),
    "data npz": tiny(**SMALL, dataset="npz", data_path="own.npz"),
    "measures": tiny(**SMALL, step_eval={"samples": 9}, track_flatness=MEASURED),
}


def write_data():
    """Write a few made-up images in each format, into the working folder."""
    labels = np.arange(10).repeat(8)
    images = np.concatenate([coloured_images(label, 8, 32) for label in range(10)])
    cifar, mnist = Path("data/cifar-10-batches-py"), Path("data/MNIST/raw")
    cifar.mkdir(parents=True), mnist.mkdir(parents=True)
    batch = {"data": images.transpose(0, 3, 1, 2).reshape(80, -1), "labels": labels.tolist()}
    for name in (*(f"data_batch_{k}" for k in range(1, 6)), "test_batch"):
        (cifar / name).write_bytes(pickle.dumps(batch))
    (cifar / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    for part in ("train", "t10k"):
        for kind, array in (("images", images[:, :28, :28, 0]), ("labels", labels)):
            header = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
            content = header + array.astype(np.uint8).tobytes()
            (mnist / f"{part}-{kind}-idx{array.ndim}-ubyte").write_bytes(content)
    write_images("own", "abcd", 8)
    np.savez("own.npz", x=images[:, :8, :8], y=labels)


def tensors(value):
    if isinstance(value, torch.Tensor):
        return [value.double().flatten()]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [tensor for item in items for tensor in tensors(item)]


def numbers(name):
    """Run a case in the working folder, and return its figures and a summary of its last state."""
    if name.startswith("data"):
        write_data()
    torch.set_default_dtype(torch.float64)
    try:
        results = train(CASES[name])
    finally:
        torch.set_default_dtype(torch.float32)
    found = [phase["final_loss"] for phase in results["phases"] if phase["steps"]]
    found += [*results["top1"], *(results["nme_top1"] or ()), *results.get("val_top1", ())]
    found += [switch["area"] for switch in results.get("stability", ())]
    for entry in results.get("flatness", ()):
        found += [entry["trace"]["value"], *entry["sharpness"].values()]
    state = final_state(results["folder"])
    state = state.get("average", state)
    if name == "learner gpm":  # Each LAPACK chooses the signs of singular vectors in its own way.
        state["attributes"] = [basis @ basis.T for basis in state["attributes"]["bases"].values()]
    for kind in ("modules", "attributes"):
        flat = torch.cat([torch.zeros(0).double(), *tensors(state[kind])])
        found += [float(flat.norm()), float(flat @ torch.arange(len(flat)).double().sin())]
    return found


def agree(found, expected):
    return len(found) == len(expected) and np.allclose(found, expected, TOLERANCE, TOLERANCE)


def write(golden):
    lines = (f" {json.dumps(name)}: {json.dumps(golden[name])}" for name in sorted(golden))
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
