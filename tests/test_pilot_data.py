"""PILOT's data sets, against the torchvision transforms that define their preprocessing."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import coloured_images, learner_of, tiny, train, write_images
from PIL import Image
from torchvision import datasets
from torchvision import transforms as T

import flad
from flad import InputError
from flad.runner.config.resolution import load_config
from flad.runner.training.plan import plan_tasks
from flad.runner.training.run_data import load_data
from flad.utils.data import DATASETS
from flad.utils.data.task_samples import Scenario

BICUBIC = T.Compose([T.Resize(256, T.InterpolationMode.BICUBIC), T.CenterCrop(224)])
PICTURES = np.concatenate([coloured_images(label, 3, 32) for label in range(4)])
SMALL = {"convnet_type": "mlp", "hidden_sizes": [8], "image_size": 14, "max_classes": 4}


@pytest.fixture
def cifar():
    Path("data/cifar-100-python").mkdir(parents=True)
    split = {
        "data": PICTURES.transpose(0, 3, 1, 2).reshape(12, -1),
        "fine_labels": np.repeat(range(4), 3).tolist(),
    }
    meta = {"fine_label_names": [f"c{n}" for n in range(100)]}
    for name, content in (("train", split), ("test", split), ("meta", meta)):
        Path("data/cifar-100-python", name).write_bytes(pickle.dumps(content))


def config_of(dataset, **changes):
    return tiny(dataset=dataset, shuffle=False, max_classes=None, num_workers=0) | changes


def first_test_batch(config):
    config = load_config(config)
    scenario = Scenario(load_data(config, Path("data")), config.dataset, torch.device("cpu"))
    return next(scenario.test[0].batches()).images


def assert_same_pixels(found, pictures):
    expected = torch.stack([T.ToTensor()(picture) for picture in pictures])
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)  # A grey level is 4e-3.


@pytest.mark.parametrize(
    ("variant", "theirs"), [("pilot", BICUBIC), ("coda_prompt", T.Resize(224))]
)
def test_cifar224_is_enlarged_only_as_it_is_used(cifar, variant, theirs):
    config = config_of("cifar224", max_classes=4, preprocessing=variant)
    assert_same_pixels(first_test_batch(config), [theirs(Image.fromarray(p)) for p in PICTURES[:6]])
    held = load_data(load_config(config), Path("data")).train.images
    assert sum(map(len, held.files)) < 1.01 * PICTURES.nbytes


@pytest.mark.parametrize(
    ("variant", "theirs"),
    [("pilot", BICUBIC), ("coda_prompt", T.Compose([T.Resize(256), T.CenterCrop(224)]))],
)
def test_folders_are_read_as_torchvision_reads_them(variant, theirs, caplog):
    write_images("data/imagenet-r/train", "ab", 2)
    write_images("data/imagenet-r/test", "ab", 1)
    noise = np.random.default_rng(0).integers(0, 256, (301, 77, 4), np.uint8)
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(noise).save("data/imagenet-r/test/a/0-clear.png")
    Image.fromarray(noise[..., :3]).save("data/imagenet-r/test/b/turned.jpg", exif=turned)
    Image.fromarray(noise[..., 0].T).save("data/imagenet-r/test/b/grey.jpg")
    expected = [image for image, _ in datasets.ImageFolder("data/imagenet-r/test", theirs)]
    assert_same_pixels(first_test_batch(config_of("imagenetr", preprocessing=variant)), expected)


def test_a_copy_that_lacks_classes_runs_only_as_a_part_and_predicts_upright():
    write_images("data/cub/train", "ab", 3), write_images("data/cub/test", "ab", 1, seed=1)
    keys = config_of("cub", **SMALL | {"max_classes": None})
    with pytest.raises(InputError, match=r"only 2 of its 200 classes.*max_classes to 2"):
        flad.run(keys, dry_run=True)
    folder = train(keys | {"max_classes": 2})["folder"]
    upright = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8))
    turned = Image.Exif()
    turned[0x0112] = 6
    upright.save("upright.png"), upright.rotate(90).save("turned.png", exif=turned)
    answers = flad.predict(folder, ["upright.png", "turned.png"])
    assert answers[0]["probabilities"] == pytest.approx(answers[1]["probabilities"])


@pytest.mark.parametrize("learner", ["replay", "joint"])
def test_an_extension_learns_a_photograph_as_it_is_seen(learner):
    write_images("data/cub/train", "ab", 3), write_images("data/cub/test", "ab", 1, seed=1)
    folder = train(config_of("cub", **SMALL | {"max_classes": 2, "model_name": learner}))["folder"]
    turned = Image.Exif()
    turned[0x0112] = 6
    noise = np.random.default_rng(0).integers(0, 256, (6, 20, 20, 3), np.uint8)
    for number, picture in enumerate(map(Image.fromarray, noise)):
        place = f"{'test' if number < 2 else 'train'}/c/{number}.png"
        for name in ("upright", "turned"):
            Path(name, place).parent.mkdir(parents=True, exist_ok=True)
        picture.save(f"upright/{place}"), picture.rotate(90).save(f"turned/{place}", exif=turned)

    upright, as_taken = (
        learner_of(flad.extend(folder, name, output=f"{name}-runs", quiet=True)).state_dict()
        for name in ("upright", "turned")
    )
    torch.testing.assert_close(as_taken, upright, rtol=0, atol=0)


def test_ranpacs_own_code_tests_on_the_whole_image(cifar):
    theirs = T.Compose([T.Resize(224, T.InterpolationMode.BICUBIC), T.CenterCrop(224)])
    found = first_test_batch(config_of("cifar224", preprocessing="ranpac", max_classes=4))
    assert_same_pixels(found, [theirs(Image.fromarray(pixels)) for pixels in PICTURES[:6]])


@pytest.mark.parametrize(("variant", "least"), [("pilot", 0.05), ("coda_prompt", 0.08)])
def test_training_crops_cover_the_published_areas(variant, least):
    input_format = DATASETS["cifar224"](preprocessing=variant, image_size=4).input_format(Path())
    image, areas = Image.new("RGB", (200, 200)), []
    image.crop = lambda b: (
        areas.append((b[2] - b[0]) * (b[3] - b[1]) / 200**2) or Image.new("RGB", (4, 4))
    )
    for draw in range(1000):
        input_format.apply(image, draw / 1000)
    assert min(areas) == pytest.approx(least, abs=0.004) and max(areas) > 0.95


@pytest.mark.parametrize(
    ("name", "folder", "classes"),
    [
        ("imagenetr", "imagenet-r", 200),
        ("imageneta", "imagenet-a", 200),
        ("cub", "cub", 200),
        ("objectnet", "objectnet", 200),
        ("omnibenchmark", "omnibenchmark", 300),
        ("vtab", "vtab-cil/vtab", 50),
    ],
)
def test_a_missing_folder_can_be_planned_for_and_is_named(name, folder, classes):
    config = load_config(config_of(name))
    assert plan_tasks(config, Path("data")).tasks[-1].total == classes
    message = f"train/CLASS/* and test/CLASS/* in {Path('data', folder)}."
    with pytest.raises(InputError, match=re.escape(message)):
        load_data(config, Path("data"))


@pytest.mark.parametrize("name", ["cifar224", "cub"])
def test_a_run_can_predict_evaluate_and_extend_twice(cifar, name):
    for seed, part in enumerate(("train", "test")):
        write_images(f"data/cub/{part}", "abcd", 3, seed=seed)
    run = train(config_of(name, **SMALL))
    assert flad.evaluate(run["folder"])["reproduced"]
    stored = json.loads(Path(run["folder"], "run.json").read_text())["layout"]["framing"]
    assert stored["bicubic"] and len(flad.predict(run["folder"], "data/cub/test")) == 12
    for number, names in enumerate(("xy", "z")):
        run = flad.extend(run["folder"], write_images(names, names, 5, 4 + 2 * number), quiet=True)
    scored = flad.evaluate(run["folder"])
    assert scored["reproduced"] and sum(c["images"] for c in scored["classes"]) == 12 + 3
