"""Folders as people really have them, with no key but the path."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import coloured_images, train, write_images
from PIL import Image

import flad
from flad.runner.config.resolution import load_config
from flad.runner.training.run_data import load_data
from flad.utils.errors import InputError

OWN = {"model_name": "joint", "dataset": "folder", "data_path": "photos", "increment": 2}
QUICK = {"convnet_type": "mlp", "hidden_sizes": [16], "image_size": 8, "init_lr": 0.02}
QUICK |= {"init_epoch": 30, "epochs": 2, "batch_size": 16}


def data(**keys):
    return load_data(load_config(OWN | {"image_size": 8, "shuffle": False} | keys), Path("data"))


def write(make, count=20, names="ab", suffix="png"):
    """`make(label, random)` gives an image's pixels."""
    random = np.random.default_rng(0)
    for label, name in enumerate(names):
        Path("photos", name).mkdir(parents=True)
        for number in range(count):
            Image.fromarray(make(label, random)).save(f"photos/{name}/{number}.{suffix}")


def half(label, random):
    """From 0 to 1, and bright in the left half or in the right."""
    return random.random((8, 8)) * 0.4 + 0.6 * ((np.arange(8) < 4) == bool(label))


def test_left_is_told_from_right():
    write(lambda *drawn: (255 * half(*drawn)).astype(np.uint8))
    assert train(OWN | QUICK)["acc"] == 100


@pytest.mark.parametrize("ink", [0, 255])
def test_dark_and_light_marks_show_on_a_transparent_ground(ink):
    def glyph(*drawn):
        return np.dstack([np.full((8, 8, 3), ink), 255 * half(*drawn)]).astype(np.uint8)

    write(glyph)
    assert np.ptp(data().train.images) > 120 and train(OWN | QUICK)["acc"] == 100


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("kind", "white"), [(np.uint16, 4000), (np.float32, 0.01)])
def test_the_range_of_deep_images_comes_from_the_training_images(kind, white, stream):
    write(lambda *drawn: (white * half(*drawn)).astype(kind), suffix="tif")
    for name in "ab":
        shutil.move(f"photos/{name}", Path(f"split/train/{name}"))
        Path(f"split/test/{name}").mkdir(parents=True)
        pixels = 2 * white * half(name == "b", np.random.default_rng(1))
        Image.fromarray(pixels.astype(kind)).save(f"split/test/{name}/bright.tif")
    results = train(OWN | QUICK | {"data_path": "split", "stream": stream, "num_workers": 0})
    input_format = json.loads(Path(results["folder"], "run.json").read_text())["layout"]["framing"]
    assert input_format["pixel_range"] == pytest.approx([0, white], abs=0.01 * white)
    assert [a["class"] for a in flad.predict(results["folder"], "split/train")] == [
        *20 * "a",
        *20 * "b",
    ]


def test_arrays_of_any_range_use_all_levels():
    values = np.random.default_rng(0).random((20, 8, 8))
    for images in (values * 2 - 1, (values * 4095).astype(np.uint16), values / 100):
        np.savez("images.npz", x=images, y=np.arange(20) % 2)
        found = load_data(load_config(OWN | {"dataset": "npz", "data_path": "images.npz"}), Path())
        assert (found.train.images.min(), found.train.images.max()) == (0, 255)


def test_deep_images_that_no_range_can_mend_are_refused():
    write(lambda *drawn: (300 * half(*drawn)).astype(np.uint16))
    for number in range(10):
        Image.fromarray(np.eye(8, k=number - 5, dtype=np.uint16) * 65535).save(
            f"photos/a/{number}.png"
        )
    with pytest.raises(InputError, match="most stay between"):
        data()
    assert np.ptp(data(pixel_range=[0, 300]).train.images[-1]) > 200


def test_dark_colours_of_16_bits_are_refused():
    write_images("photos", "ab", 5)
    pixels = np.random.default_rng(0).integers(0, 4096, (8, 8, 3)).astype(">u2")
    Path("photos/a/camera.png").write_bytes(png_of_16_bits(pixels))
    with pytest.raises(InputError, match=r"camera\.png.*colours of 16 bits"):
        data()


def png_of_16_bits(pixels):
    def chunk(kind, content):
        return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)

    header = pixels.shape[1].to_bytes(4) + len(pixels).to_bytes(4) + bytes([16, 2, 0, 0, 0])
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("kind", ["folder", "streamed", "npz"])
def test_copies_stay_on_one_side_of_every_drawn_split(kind):
    write_images("photos", "ab", 15, size=8)
    for path in list(Path("photos").glob("*/*.png")):
        Image.open(path).save(path.with_name(f"copy of {path.stem}.bmp"))
    shutil.copy("photos/a/0.png", "photos/b/misfiled.png")
    keys = OWN | {"image_size": 8, "stream": kind == "streamed"}
    if kind == "npz":
        files = sorted(Path("photos").glob("*/*"))
        np.savez(
            "all.npz",
            x=[np.asarray(Image.open(f)) for f in files],
            y=[f.parent.name for f in files],
        )
        keys = OWN | {"dataset": "npz", "data_path": "all.npz"}
    found = load_data(load_config(keys | {"val_fraction": 0.25}), Path("data"))
    sides = [
        {
            image.tobytes()
            for image in (p.images.decode(range(len(p.labels))) if kind == "streamed" else p.images)
        }
        for p in (found.train, found.validation, found.test)
    ]
    assert sum(map(len, sides)) == len(set.union(*sides)) == 30 and min(map(len, sides)) >= 5


def test_copies_across_the_users_own_split_are_left_out_and_counted():
    write_images("photos/train", "ab", 6), write_images("photos/test", "ab", 2, seed=1)
    keys = OWN | QUICK | {"init_epoch": 1}
    clean = train(keys, "clean")
    for number in range(3):
        shutil.copy(f"photos/train/a/{number}.png", f"photos/test/a/again{number}.png")
    leaking = train(keys)
    assert (clean["test_copies_left_out"], leaking["test_copies_left_out"]) == (0, 3)
    assert len(flad.load(leaking["folder"]).samples()) == 4 and leaking["top1"] == clean["top1"]
    for file in Path("photos/test/a").glob("[01].png"):
        file.unlink()
    with pytest.raises(InputError, match="All test images of 'a' are training images too"):
        train(keys, "other")


@pytest.mark.parametrize("stream", [False, True])
def test_evaluate_leaves_out_the_images_that_the_run_trained_on(stream, caplog):
    write_images("photos", "ab", 10)
    results = train(OWN | QUICK | {"init_epoch": 1, "stream": stream, "num_workers": 0})
    for _ in ("from the cache", "from the images"):
        found = flad.evaluate(results["folder"], on="photos")
        assert (found["trained_on"], found["now"]["top1"]) == (16, results["acc"])
        assert sum(each["images"] for each in found["classes"]) == 4
        shutil.rmtree("data/cache")
    Path("photos").rename("moved")
    assert flad.evaluate(results["folder"], on="moved")["trained_on"] == 0
    assert "cannot check that none of them is scored" in caplog.text


def test_numbers_that_could_be_names_are_refused():
    write_images("photos", map(str, range(12)), 2)
    with pytest.raises(InputError, match=r'\["0", "1", "2", "3"\].*\["0", "1", "10", "11"\]'):
        train(OWN | QUICK | {"class_order": [0, 1, 2, 3]})
    assert train(OWN | QUICK | {"class_order": [1, 0], "init_epoch": 1})["class_names"] == [
        "1",
        "0",
    ]


def listed(form):
    """Two classes of four images, of which the lists name the last for testing."""
    lines = {"train": [], "test": []}
    for label, name in enumerate(["cat", "big dog"]):
        for number, pixels in enumerate(coloured_images(label, 4, 8)):
            file = f"images/{name} {number}.png" if form == "flat" else f"{name}/{number}.png"
            Path("photos", file).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(Path("photos", file))
            line = {
                "flat": f"{file.removeprefix('images/')} {name}",
                "numbered": f"{file}\t{label}",
                "paths": file.replace("/", "\\"),
                "csv": f'"{file}";{name}',
            }[form]
            lines["test" if number == 3 else "train"].append(line)
    for part, own in lines.items():
        text = "\r\n".join(["path;label"] * (form == "csv") + own)
        Path(f"photos/{part}.{'csv' if form == 'csv' else 'txt'}").write_text(text, "utf-8-sig")


@pytest.mark.parametrize("form", ["flat", "numbered", "paths", "csv"])
def test_lists_give_the_split(form):
    listed(form)
    found = data()
    assert found.layout.class_names == ["big dog", "cat"] and len(found.train.labels) == 6
    assert np.array_equal(found.test.images, [coloured_images(c, 4, 8)[3] for c in (1, 0)])


def test_cub_is_read_as_it_is_shipped():
    write_images("photos/images", ["001.Albatross", "002.Auklet"], 3, size=8)
    files = sorted(path.relative_to("photos/images") for path in Path("photos").rglob("*.png"))
    Path("photos/images.txt").write_text("".join(f"{n} {f}\n" for n, f in enumerate(files, 1)))
    Path("photos/train_test_split.txt").write_text("1 0\n2 1\n3 1\n4 1\n5 0\n6 0\n")
    Path("photos/parts").mkdir()
    found = data()
    assert found.layout.class_names == ["001.Albatross", "002.Auklet"]
    assert found.train.labels.tolist() == [0, 0, 1] and found.test.labels.tolist() == [0, 1, 1]


def test_broken_lists_are_refused_and_a_drawn_split_is_announced():
    listed("numbered")
    Path("photos/test.txt").write_text("cat/3.png 0\ncat/9.png 0")
    with pytest.raises(InputError, match=r"test\.txt, line 2: there is no image"):
        data()
    Path("photos/test.txt").write_text("Notes on testing.")
    with pytest.raises(InputError, match='"layout": "folders"'):
        data()
    results = train(OWN | QUICK | {"layout": "folders", "init_epoch": 1})
    assert "2 of its 8 images are drawn" in Path(results["folder"], "train.log").read_text()


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        (["train800", "val200", "test"], "look like splits"),
        (["train", "test", "unlabelled"], "look like splits"),
        (["cat/train", "cat/test", "dog/train", "dog/test"], "real classes or splits"),
        (["art/cat", "art/dog", "photo/cat", "photo/dog"], "real classes or splits"),
        (["Polar bear", "polar_bear", "fox"], "look like one class"),
    ],
)
def test_folders_that_are_probably_not_the_classes_are_refused(folders, words):
    write_images("photos", folders, 3)
    with pytest.raises(InputError, match=words):
        data()
    assert data(layout="folders").layout.class_names == sorted({f.split("/")[0] for f in folders})


def test_a_train_among_other_vehicles_is_a_class():
    write_images("photos", ["bus", "train", "tram", "-1", "1"], 3)
    assert len(data().layout.class_names) == 5
