"""Named augmentations: what they compute, and the random streams that they draw from."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_same_run, final_state, tiny, train, with_stops
from PIL import Image
from torchvision import transforms

import flad
from flad import InputError
from flad.runner.config.resolution import load_config
from flad.runner.store.code.running import running_code
from flad.utils.data import AUGMENTATIONS, register_augmentation
from flad.utils.data.samples import Source
from flad.utils.data.transform import DRAWS, Transform

PIXELS = torch.tensor(np.random.default_rng(0).integers(1, 256, (24, 32, 32, 3), np.uint8))
STRONG = ["autoaugment", "cutout"]


def augmented(names, pixels, draws):
    images = Transform([0.0], [1.0], augmentations=names)(pixels, draws)
    return (images * 255).round().byte().permute(0, 2, 3, 1)


def drawing_from_every_stream(image):
    image.paste(
        (random.randrange(256), np.random.randint(256), int(torch.randint(256, ()))), (0, 0, 1, 1)
    )
    return image


@pytest.mark.parametrize("name", ["autoaugment", "randaugment", "cutout", "own"])
def test_an_image_depends_on_its_own_draws_alone(name):
    register_augmentation("own")(drawing_from_every_stream)
    pixels, draws = PIXELS.clone(), torch.rand(24, DRAWS)
    whole = augmented([name], pixels, draws)
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    assert torch.equal(
        augmented([name], pixels[5:9].flip(0), draws[5:9].flip(0)), whole[5:9].flip(0)
    )
    assert random.random() == random.Random(1).random()
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(1))
    assert (augmented([name], pixels, torch.rand(24, DRAWS)) != whole).flatten(1).any(1).sum() > 15
    assert torch.equal(augmented([name], pixels, None), PIXELS) and torch.equal(pixels, PIXELS)


def test_each_augmentation_has_a_stream_of_its_own():
    seen = []
    for name in "ab":
        register_augmentation(name)(lambda image: seen.append(float(torch.rand(()))) or image)
    draws = torch.rand(1, DRAWS)
    augmented(["a", "b"], PIXELS[:1], draws), augmented(["b"], PIXELS[:1], draws)
    assert seen[0] != seen[1] == seen[2]


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        (
            "autoaugment",
            transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10, fill=[128] * 3),
        ),
        ("randaugment", transforms.RandAugment(2, 9, fill=[128] * 3)),
    ],
)
def test_the_policies_are_torchvisions_after_crop_flip_and_brightness(name, theirs):
    states, draws = [], torch.rand(24, DRAWS)
    ours = AUGMENTATIONS[name]
    AUGMENTATIONS[name] = lambda image: states.append(torch.get_rng_state()) or ours(image)
    plain = Transform([0.0], [1.0], 4, True, 0.25)
    before, after = (
        (t(PIXELS, draws) * 255).round().byte().permute(0, 2, 3, 1).numpy()
        for t in (plain, plain.with_augmentations([name]))
    )
    for state, image, found in zip(states, before, after, strict=True):
        torch.set_rng_state(state)
        assert np.array_equal(theirs(Image.fromarray(image)), found)


@pytest.mark.parametrize("channels", [3, 1])
def test_autoaugments_own_tables_of_tones_equal_pillows_on_dull_and_flat_images(channels):
    theirs = transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10, fill=128)
    draw = np.random.default_rng(0)
    for seed in range(600):
        low, span, side = draw.integers(200), draw.choice([1, 2, 56]), draw.choice([8, 32])
        values = draw.integers(low, low + span, (side, 40, channels), np.uint8)
        image, found = Image.fromarray(values.squeeze()), []
        for policy in (AUGMENTATIONS["autoaugment"], theirs):
            torch.manual_seed(seed)
            found.append(policy(image))
        assert np.array_equal(*found), seed


def test_cutout_blackens_16_pixels_a_side_around_any_pixel():
    white = torch.full((600, 32, 32, 1), 255, dtype=torch.uint8)
    holes = augmented(["cutout"], white, torch.rand(600, DRAWS))[..., 0] == 0
    rows, columns = holes.any(2), holes.any(1)
    assert torch.equal(holes, rows[:, :, None] & columns[:, None, :])
    expected = {tuple(range(max(0, centre - 8), min(32, centre + 8))) for centre in range(32)}
    for lines in (rows, columns):
        assert {tuple(line.nonzero().flatten().tolist()) for line in lines} == expected


def test_a_flip_without_a_crop_mirrors_by_the_third_draw():
    draws = torch.tensor([[0.9, 0.9, 0.4, 0.9], [0.1, 0.1, 0.6, 0.1]])
    flip = Transform([0.5], [0.2], flip=True)
    assert torch.equal(flip(PIXELS[:2], draws), flip(torch.stack([PIXELS[0].flip(1), PIXELS[1]])))


def test_adding_augmentations_leaves_the_first_transform_alone():
    plain = Transform([0.5], [0.2], 4, True)
    strong, draws = plain.with_augmentations(STRONG), torch.rand(24, DRAWS)
    assert (plain.augmentations, strong.augmentations) == ([], STRONG)
    assert strong.with_augmentations(["cutout"]) is strong
    completed = plain.with_augmentations(["cutout"]).with_augmentations(STRONG)
    expected = Transform([0.5], [0.2], 4, True, augmentations=STRONG)(PIXELS, draws)
    assert torch.equal(completed(PIXELS, draws), expected)
    assert expected.stride() == plain(PIXELS, draws).stride()


def test_pycils_data_set_names_and_wrong_names():
    for name in ("cifar10", "cifar100"):
        usual, strong = (load_config(tiny(dataset=n)).dataset for n in (name, f"{name}_aa"))
        assert strong.model_dump() == usual.model_dump() | {"augmentations": STRONG}
    assert load_config(tiny(augmentations=["AutoAugment"])).dataset.augmentations == STRONG[:1]
    with pytest.raises(InputError, match=r"^augmentations: unknown name 'cutuot'.*cutout"):
        load_config(tiny(augmentations=["cutuot"]))
    with pytest.raises(InputError, match=r"^augmentations: 'cutout' appears twice"):
        load_config(tiny(augmentations=["cutout", "Cutout"]))


@pytest.mark.parametrize(
    "wrong", [transforms.ToTensor(), transforms.Resize(8), transforms.Grayscale()]
)
def test_an_augmentation_must_keep_the_size_and_mode(wrong):
    register_augmentation("wrong")(wrong)
    with pytest.raises(InputError, match="wrong must return a Pillow image of 32×32 in mode RGB"):
        augmented(["wrong"], PIXELS, torch.rand(24, DRAWS))


def test_the_manuals_plugin_resumes_exactly_and_goes_stale_when_edited(forget):
    plugin = re.findall(r"```python\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.DOTALL)[0]
    Path("mine.py").write_text(plugin)
    usual = tiny(convnet_type="mlp", hidden_sizes=[8], max_classes=4, plugins=["mine.py"])
    plain, config = train(usual), usual | {"augmentations": ["turn", "upside_down", *STRONG]}
    whole, (resumed, stops) = train(config, "whole"), with_stops(config, 3)
    assert stops
    assert_same_run(whole, resumed)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(final_state(plain["folder"]), final_state(whole["folder"]))
    forget(), Path("mine.py").write_text(plugin.replace("0.1", "0.2"))
    assert train(usual)["stale"] == []
    with pytest.raises(flad.StaleRunError, match=r"mine\.py"):
        train(config)


def test_each_transform_that_a_notebook_registers_is_watched():
    def fingerprint(*angles):
        for name, angle in zip("ab", angles, strict=True):
            flad.register_augmentation(name)(transforms.RandomRotation(angle))
        return running_code(load_config(tiny(augmentations=["a", "b"]))).code

    assert fingerprint(5, 9) == fingerprint(5, 9) not in (fingerprint(6, 9), fingerprint(5, 8))


@pytest.mark.parametrize("workers", [0, 2])
def test_workers_make_the_batches_that_the_step_would_have_made(workers, start_method):
    register_augmentation("own")(drawing_from_every_stream)
    transform = Transform([0.5], [0.2], 4, True, 0.2, [*STRONG, "own"])
    source = Source(PIXELS.numpy(), np.arange(24), transform, torch.device("cpu"), workers)
    requests = list(source.select(np.arange(24)).requests(7, (1,), stop=6))
    for ahead, (rows, draws) in zip(source.fetch(requests, transform), requests, strict=True):
        assert ahead.draws is None and torch.equal(ahead.labels, rows)
        assert torch.equal(transform(ahead.pixels), transform(PIXELS[rows], draws))


def test_a_workers_complaint_arrives_without_a_traceback(start_method):
    register_augmentation("wrong")(transforms.Resize(4))
    with pytest.raises(InputError, match=r"^augmentations: wrong must return"):
        train(tiny(augmentations=["wrong"], num_workers=1))
