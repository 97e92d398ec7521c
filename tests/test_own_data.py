import shutil
import unicodedata
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import assert_same_run, coloured_images, tiny, train, write_images
from PIL import Image

from flad import InputError, StaleRunError
from flad.runner.trained import TrainedRun
from flad.utils.data import DATASETS, image_files
from flad.utils.data.image_files import open_image

NAMES = ["apple pie", "crème", "train", "zebra"]


def own(path, **changes):
    return tiny(dataset="folder", data_path=str(path), image_size=12, max_classes=None, **changes)


def with_splits(folder, test="test"):
    write_images(f"{folder}/train", NAMES, 9)
    write_images(f"{folder}/{test}", NAMES, 3, seed=1)
    return Path(folder)


def test_a_messy_folder_gives_the_same_run_as_a_clean_one():
    messy = with_splits("messy", "Val")
    for number, path in enumerate(sorted(messy.rglob("*.png"))):
        image = Image.open(path).copy()
        path.unlink()
        exif = Image.Exif()
        exif[0x0112] = 6
        match number % 5:
            case 0:
                image.convert("RGBA").save(path.with_suffix(".PNG"))
            case 1:
                image.convert("CMYK").save(path.with_suffix(".tif"))
            case 2:
                image.rotate(90).save(path, exif=exif)
            case 3:
                image.save(path.with_suffix(".BMP"))
            case 4:
                colours, index = np.unique(np.reshape(image, (-1, 3)), axis=0, return_inverse=True)
                indexed = Image.fromarray(index.reshape(12, 12).astype(np.uint8))
                indexed.putpalette(colours.tobytes())
                indexed.save(path)
    for folder in (messy, messy / "train", messy / "train/zebra"):
        for junk in (
            ".DS_Store",
            "._0.png",
            "Thumbs.db",
            "notes.txt",
            "__MACOSX/0.png",
            ".ipynb_checkpoints/0.png",
        ):
            (folder / junk).parent.mkdir(exist_ok=True)
            (folder / junk).write_text("junk")
    (messy / "train/crème").rename(messy / "train" / unicodedata.normalize("NFD", "crème"))
    assert_same_run(train(own(with_splits("clean")), "a"), train(own(messy), "b"))


def test_grey_16_bit_and_transparent_images():
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    (
        Image.fromarray(grey).save("8.png"),
        Image.fromarray(grey.astype(np.uint16) * 257).save("16.png"),
    )
    for name in ("8.png", "16.png"):
        assert np.array_equal(open_image(name), np.stack([grey] * 3, 2))
    Image.new("RGBA", (2, 2), (200, 100, 50, 0)).save("clear.png")
    assert not np.any(open_image("clear.png"))


def test_one_folder_per_class_mixed_sizes_small_classes_and_a_last_batch_of_one():
    write_images("own", "ab", 10), write_images("own", "c", 2, 2, size=31)
    results = train(own("own", class_order=["c", "a", "b"], task_sizes=[2, 1], batch_size=4))
    assert results["class_order"] == [2, 0, 1] and results["phases"][0]["images"] == 9
    listings = [
        DATASETS["folder"](data_path="own", split_seed=s).listing(Path()) for s in (0, 0, 1)
    ]
    assert listings[0] == listings[1] != listings[2]
    assert not set(listings[0]["train"]["a"]) & set(listings[0]["test"]["a"])


def test_normalisation_is_computed_from_the_training_images():
    layout = TrainedRun.open(train(own(with_splits("own")))["folder"]).layout
    pixels = np.concatenate([coloured_images(label, 9) for label in range(4)]).reshape(-1, 3) / 255
    assert layout.mean == pytest.approx(pixels.mean(0), abs=1e-4)
    assert layout.std == pytest.approx(pixels.std(0), abs=1e-4)


@pytest.mark.parametrize("workers", [0, 2])
def test_streaming_gives_the_same_run_as_memory(workers):
    config = own(with_splits("own"), optimizer={"name": "entropy", "inner_steps": 2})
    assert_same_run(train(config), train(config | {"stream": True, "num_workers": workers}))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda: Path("own/train/zebra/3.png").write_bytes(
                Path("own/train/zebra/3.png").read_bytes()[:200]
            ),
            "zebra/3.png",
        ),
        (lambda: Path("own/train/empty").mkdir(), "no images: empty"),
        (lambda: shutil.rmtree("own/test/zebra"), "only one of.*zebra"),
        (lambda: shutil.rmtree("own/test"), "no test/ or val/"),
        (lambda: Path("own/train/zebra/phone.HEIC").touch(), "phone.HEIC"),
    ],
)
def test_faults_are_named_before_training(damage, message, stream):
    with_splits("own"), damage()
    with pytest.raises(InputError, match=message):
        train(own("own", stream=stream))
    assert not list(Path().rglob("run.json"))


def test_an_oversized_image_is_refused(monkeypatch):
    monkeypatch.setattr(image_files, "MAX_PIXELS", 100)
    with pytest.raises(InputError, match="more than 100 pixels"):
        train(own(with_splits("own")))


def test_images_are_decoded_once_until_one_changes(monkeypatch):
    folder, opened = with_splits("own"), Mock(wraps=open_image)
    monkeypatch.setattr(image_files, "open_image", opened)
    train(own(folder)), train(own(folder, seed=2))
    assert opened.call_count == 48
    Image.new("RGB", (12, 12)).save(folder / "test/zebra/0.png")
    with pytest.raises(StaleRunError, match="data has changed"):
        train(own(folder))


def test_moved_data_is_the_same_run_and_other_data_is_another():
    first = train(own(with_splits("own")))
    shutil.move("own", "moved")
    assert train(own("moved")) == first
    write_images("other", NAMES, 6, seed=5)
    second = train(own("other"))
    assert second["folder"] != first["folder"] and train(own("other")) == second


def test_npz_layouts_give_the_same_run():
    x = np.concatenate([coloured_images(label, 8) for label in range(4)])
    y, test = np.repeat([3, 5, 8, 10], 8), np.arange(32) % 4 == 0
    np.savez("a.npz", x_train=x[~test], y_train=y[~test], x_test=x[test], y_test=y[test])
    floats = x.transpose(0, 3, 1, 2) / 255
    np.savez(
        "b.npz",
        x_train=floats[~test],
        y_train=y[~test, None],
        x_test=floats[test],
        y_test=y[test] * 1.0,
    )
    a, b = (
        train(tiny(dataset="npz", data_path=f"{n}.npz", max_classes=None, shuffle=False), n)
        for n in "ab"
    )
    assert_same_run(a, b)
    assert a["class_names"] == ["3", "5", "8", "10"]
    np.savez("c.npz", x=x[..., 0], y=y.astype(str))
    assert (
        train(tiny(dataset="npz", data_path="c.npz", max_classes=None))["phases"][0]["images"] == 12
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.zeros(3)}, "It holds: images"),
        ({"x": np.full((4, 8, 8), -1.0), "y": np.zeros(4)}, "floats from 0 to 1"),
        ({"x": np.zeros((4, 8, 8)), "y": np.eye(4)}, "one label per image"),
        ({"x": np.array([{}]), "y": np.zeros(1)}, "allow_pickle"),
    ],
)
def test_bad_arrays_are_explained(arrays, message):
    np.savez("a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        train(tiny(dataset="npz", data_path="a.npz"))
