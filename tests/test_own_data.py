import re
import shutil
import struct
import unicodedata
import warnings
import zipfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import assert_same_run, coloured_images, tiny, train, write_images
from PIL import Image
from processes import POSIX

import flad
from flad import InputError, StaleRunError
from flad.runner.config.resolution import load_config
from flad.runner.training.run_data import load_data
from flad.utils.data import DATASETS, image_files
from flad.utils.data.image_files import InputFormat, open_image

NAMES = ["apple pie", "crème", "train", "zebra"]
#: The fingerprint that release 0.1 gives the clean folder of `with_splits`.
RELEASED = "d03b68b7f3a552bc"


def own(path, **changes):
    keys = {"dataset": "folder", "data_path": str(path), "image_size": 12, "max_classes": None}
    return tiny(convnet_type="mlp", hidden_sizes=[8], increment=4) | keys | changes


def arrays(path="a.npz", **changes):
    return tiny(dataset="npz", data_path=path, max_classes=None, shuffle=False) | changes


def data_of(config):
    return load_data(load_config(config), Path("data"))


def with_splits(folder, test="test"):
    write_images(f"{folder}/train", NAMES, 9)
    write_images(f"{folder}/{test}", NAMES, 3, seed=1)
    return Path(folder)


def test_a_messy_folder_gives_the_same_data_as_a_clean_one(caplog):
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
            "@eaDir/0.png",
            "$RECYCLE.BIN/0.png",
        ):
            (folder / junk).parent.mkdir(exist_ok=True)
            (folder / junk).write_text("junk")
    (messy / "train/crème").rename(messy / "train" / unicodedata.normalize("NFD", "crème"))
    if POSIX:  # Windows keeps links for administrators.
        shutil.move(messy / "train/train", "elsewhere")
        (messy / "train/train").symlink_to(Path("elsewhere").resolve())
    (messy / "Val/zebra/more").mkdir()
    next((messy / "Val/zebra").glob("2.*")).rename(messy / "Val/zebra/more/2.png")
    assert data_of(own(messy)).fingerprint == RELEASED and not caplog.text


def test_grey_16_bit_and_transparent_images():
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    (
        Image.fromarray(grey).save("8.png"),
        Image.fromarray(grey.astype(np.uint16) * 257).save("16.png"),
    )
    for name in ("8.png", "16.png"):
        assert np.array_equal(open_image(name, InputFormat(1, 1)), np.stack([grey] * 3, 2))
    Image.new("RGBA", (2, 2), (200, 100, 50, 0)).save("clear.png")
    assert not np.any(open_image("clear.png", InputFormat(1, 1)))


def test_one_folder_per_class_mixed_sizes_small_classes_and_a_last_batch_of_one():
    write_images("own", "ab", 10), write_images("own", "c", 2, 2, size=31)
    results = train(own("own", class_order=["c", "a", "b"], task_sizes=[2, 1], batch_size=4))
    assert results["class_order"] == [2, 0, 1] and results["phases"][0]["images"] == 9
    listings = [
        [{image.tobytes() for image in part.images} for part in (content.train, content.test)]
        for content in (
            DATASETS["folder"](data_path="own", split_seed=s).read(Path()) for s in (0, 0, 1)
        )
    ]
    assert listings[0] == listings[1] != listings[2]
    assert not set.intersection(*listings[0])


def test_normalisation_is_computed_from_the_training_images():
    layout = data_of(own(with_splits("own"))).layout
    pixels = np.concatenate([coloured_images(label, 9) for label in range(4)]).reshape(-1, 3) / 255
    assert layout.mean == pytest.approx(pixels.mean(0), abs=1e-4)
    assert layout.std == pytest.approx(pixels.std(0), abs=1e-4)


@pytest.mark.parametrize("workers", [0, 2])
def test_streaming_gives_the_same_run_as_memory(workers, start_method):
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
            r"zebra.3\.png",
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
    train(own(folder)), data_of(own(folder, seed=2))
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


def test_npz_layouts_give_the_same_data():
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
    a, b = data_of(arrays("a.npz")), data_of(arrays("b.npz"))
    assert a.fingerprint == b.fingerprint and a.layout == b.layout
    assert a.layout.class_names == ["3", "5", "8", "10"] and np.array_equal(a.test.images, x[test])
    np.savez("c.npz", x=x[..., 0], y=y.astype(str))
    assert train(arrays("c.npz", convnet_type="mlp", increment=4))["phases"][0]["images"] == 24


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"images": np.zeros(3)}, "It holds: images"),
        ({"x": np.zeros((4, 8, 8)), "y": np.eye(4)}, "one label per image"),
        ({"x": np.array([{}]), "y": np.zeros(1)}, "allow_pickle"),
        ({"x": np.zeros((2, 8, 8)), "y": np.array(["a", "b"], object)}, r"y.astype\(str\)"),
        ({"x": np.zeros((2, 8, 8)), "y": np.array([1e300, 1])}, "whole numbers or names"),
        ({"x": np.zeros((2, 8, 8)), "y": np.zeros(2, "i4,i4")}, "whole numbers or names"),
        ({"x": np.full((2, 8, 8), np.nan), "y": np.zeros(2)}, "finite"),
        ({"x": np.full((2, 8, 8), "a"), "y": np.zeros(2)}, "finite"),
    ],
)
def test_bad_arrays_are_explained(members, message):
    np.savez("a.npz", **members)
    with pytest.raises(InputError, match=message):
        train(arrays())


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_is_refused_or_gives_the_same_data(save):
    x, y = coloured_images(0, 4, size=4), [0, 0, 1, 1]
    save("a.npz", x=x, y=y)
    sound, expected = Path("a.npz").read_bytes(), data_of(arrays()).fingerprint
    for place in range(0, len(sound), 5):
        Path("a.npz").write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
        try:
            assert data_of(arrays()).fingerprint == expected
        except InputError as error:
            assert "a.npz" in str(error)


def test_members_of_an_npz_that_are_not_used_are_named(caplog):
    np.savez("a.npz", x=coloured_images(0, 4), y=["é".encode()] * 2 + [b"a"] * 2, about={})
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.writestr("notes.txt", "text")
    assert data_of(arrays()).layout.class_names == ["a", "é"]
    assert "'about', 'notes.txt'" in caplog.text
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.writestr("x", "text"), archive.writestr("y", "text")
    with pytest.raises(InputError, match=r"Cannot read .*a\.npz"):
        data_of(arrays())


@pytest.mark.parametrize(
    ("training", "testing", "unlabelled"),
    [
        ("Training", "Testing", None),
        ("TRAIN", "Validation", None),
        ("training_set", "test_set", None),
        ("Train Images", "eval", None),
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred/seg_pred"),
        ("train", "valid", "test"),
        ("train", "val", "test/unknown"),
    ],
)
def test_splits_are_recognised_in_their_usual_spellings(training, testing, unlabelled, caplog):
    write_images(f"own/{training}", NAMES, 9), write_images(f"own/{testing}", NAMES, 3, seed=1)
    if unlabelled:
        write_images("own", [unlabelled], 2)
    assert data_of(own("own")).fingerprint == RELEASED
    assert (
        f"{Path('own', unlabelled.split('/')[0])}'" in caplog.text
        if unlabelled
        else not caplog.text
    )


@pytest.mark.parametrize(
    ("folders", "classes", "warning"),
    [
        ("@eagle b", "@eagle b", None),
        ("freight_train/x test_tube/y", "freight_train test_tube", None),
        (".22_calibre a b", "a b", "starts with a dot: .*22_calibre"),
        ("caf\u00e9 cafe\u0301 b", "b caf\u00e9", "two Unicode spellings"),
    ],
)
def test_every_class_folder_is_used_or_named(folders, classes, warning, caplog):
    try:
        write_images("own", folders.split(), 2)
    except FileExistsError:
        pytest.skip("this file system has one spelling of each name")
    data = data_of(own("own", increment=1, shuffle=False))
    assert data.layout.class_names == classes.split()
    visible = [name for name in folders.split() if not name.startswith(".")]
    assert len(data.train.labels) + len(data.test.labels) == 2 * len(visible)
    assert re.search(warning, caplog.text) if warning else not caplog.text


def test_splits_without_class_folders_are_not_learnt_as_classes():
    write_images("own", ["Training", "Testing"], 2)
    with pytest.raises(InputError, match="not in class folders"):
        data_of(own("own"))


def test_what_is_skipped_is_named_once_and_kept_in_each_runs_log(capsys):
    folder = with_splits("own")
    write_images(folder / "val", NAMES, 1)
    for name in ("loose.png", "zebra/.hidden.png", "zebra/IMG_1", "apple pie/clip.mp4"):
        shutil.copy(folder / "train/zebra/0.png", folder / "train" / name)
    skipped = ["loose.png", ".hidden.png", "IMG_1", "clip.mp4", Path("own/val")]
    if POSIX:
        (folder / "train/gone").symlink_to("unmounted")
        skipped.append("train/gone")
    runs = flad.run(own(folder, seed=[1, 2], test_fraction=0.5), quiet=True)
    logs = [Path(run["folder"], "train.log").read_text() for run in runs]
    for text in (capsys.readouterr().err, *logs):
        for name in skipped:
            assert text.count(f"{name}'") == 1
        assert "test_fraction has no effect" in text
    assert flad.load(runs[0]["folder"]).folder.read("run.json")["data"] == RELEASED


def save_grey(folder, convert, suffix="png"):
    for label in range(4):
        Path(folder, str(label)).mkdir(parents=True)
        for number, pixels in enumerate(coloured_images(label, 3)[..., 0]):
            Image.fromarray(convert(pixels)).save(f"{folder}/{label}/{number}.{suffix}")
    return folder


def test_pixel_range_says_which_values_are_black_and_white(caplog):
    expected = data_of(own(save_grey("8", lambda x: x))).fingerprint
    assert not caplog.text
    save_grey("16", lambda x: x.astype(np.uint16) * 4)
    assert data_of(own("16", pixel_range=[0, 1020])).fingerprint == expected and not caplog.text
    save_grey("signed", lambda x: x.astype(np.float32) - 100, "tif")
    assert data_of(own("signed", pixel_range=[-100, 155])).fingerprint == expected
    folder = train(own("16", pixel_range=[0, 1020]))["folder"]
    deep, plain = flad.predict(folder, ["16/1/0.png", "8/1/0.png"])
    assert deep["probabilities"] == pytest.approx(plain["probabilities"], abs=1e-6)


def test_pixel_range_scales_and_clips_arrays(caplog):
    x, y = coloured_images(1, 4), [0, 0, 1, 1]
    np.savez("a.npz", x=x, y=y), np.savez("b.npz", x=x / 127.5 - 1, y=y)
    expected = data_of(arrays())
    assert data_of(arrays("b.npz", pixel_range=[-1, 1])).fingerprint == expected.fingerprint
    window = data_of(arrays(pixel_range=[50, 135])).train.images
    assert np.array_equal(window, np.clip((expected.train.images.astype(int) - 50) * 3, 0, 255))
    assert not caplog.text


def test_further_frames_are_named(caplog):
    save_grey("own", lambda x: np.stack([x * 0, x], 2))
    pages = [Image.new("L", (12, 12), level) for level in (0, 255)]
    pages[0].save("own/0/stack.tif", save_all=True, append_images=pages[1:])
    data_of(own("own"))
    assert re.search("first frame.*stack.tif", caplog.text)


def test_a_tag_of_the_wrong_type_does_not_stop_an_image_being_turned():
    # Orientation 6, and XResolution as the text "72" where a fraction belongs.
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    picture = Image.fromarray(coloured_images(1, 1)[0, :8])
    picture.save("plain.jpg"), picture.save("odd.jpg", exif=exif)
    assert np.array_equal(
        open_image("odd.jpg", InputFormat(1, 1)),
        np.rot90(open_image("plain.jpg", InputFormat(1, 1)), -1),
    )


def test_any_decoders_error_names_the_file(monkeypatch):
    Image.new("L", (4, 4)).save("a.png")
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", Mock(side_effect=struct.error("short")))
    with pytest.raises(InputError, match=r"a\.png.*short"):
        open_image("a.png", InputFormat(1, 1))


def test_large_images_within_the_limit_print_no_library_warning(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with warnings.catch_warnings(record=True, action="always") as caught:
        before = list(warnings.filters)
        assert data_of(own(with_splits("own"))).fingerprint == RELEASED
        assert not caught and warnings.filters == before
