"""Published data sets and config files in the form that their authors give out."""

import io
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, coloured_images, tiny, train, write_config, write_images
from PIL import Image
from scipy.io import savemat

import flad
from flad.runner.config.resolution import load_config
from flad.utils.data import DATASETS
from flad.utils.data.image_files import InputFormat

WNIDS = ["n01", "n02"]
PYCIL = {"prefix": "a", "memory_size": 0, "shuffle": False, "init_cls": 20, "increment": 20}


def write_imagenet(folder):
    write_images(folder / "train", WNIDS, 1)
    (folder / "val").mkdir()
    for number, pixels in enumerate(coloured_images(0, 3), 1):
        Image.fromarray(pixels).save(folder / f"val/ILSVRC2012_val_{number:08}.JPEG")


def listed_for_test(name):
    found = DATASETS[name].model_validate({}).listing(Path("data"))["test"]
    return {name: [int(Path(file).stem[-8:]) for file in files] for name, files in found.items()}


def test_imagenet_as_kaggle_ships_it_and_a_dry_run_that_agrees_with_the_run(capsys):
    config = write_config(tiny(dataset="imagenet1000", max_classes=2, increment=1))
    for missing in ("cannot be downloaded", "LOC_val_solution.csv"):
        dry, real = (cli(capsys, "--config", config, *flag) for flag in (["--dry-run"], []))
        assert dry[0] == real[0] == 2 and missing in dry[2] and missing in real[2]
        assert "sharp epochs" in dry[1]
        if not Path("data/imagenet1000").exists():
            write_imagenet(Path("data/imagenet1000/ILSVRC/Data/CLS-LOC"))
    rows = (f"ILSVRC2012_val_{n:08},{WNIDS[n % 2]} 1 2 3 4 " for n in (3, 1, 2))
    table = "\n".join(["ImageId,PredictionString", *rows])
    Path("data/imagenet1000/LOC_val_solution.csv").write_text(table)
    assert listed_for_test("imagenet1000") == {"n01": [2], "n02": [1, 3]}
    assert cli(capsys, "--config", config, "--dry-run")[0] == 0


def test_imagenet_with_its_devkit_as_torchvision_reads_it():
    write_imagenet(folder := Path("data/imagenet1000"))
    (kit := folder / "ILSVRC2012_devkit_t12/data").mkdir(parents=True)
    fields = [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("words", "O")]
    savemat(kit / "meta.mat", {"synsets": np.array([(1, "n02", "b"), (2, "n01", "a")], fields)})
    (kit / "ILSVRC2012_validation_ground_truth.txt").write_text("1\n1\n2\n")
    assert listed_for_test("imagenet1000") == {"n01": [3], "n02": [1, 2]}


def test_imagenet_100_as_two_lists_beside_the_whole():
    for part in ("train", "val"):
        write_images(f"data/imagenet100/{part}", ["n01", "n02", "n03"], 1)
        Path(f"data/imagenet100/{part}_100.txt").write_text("n01/0.png 0\nn03/0.png 1\n")
    dataset = DATASETS["imagenet100"].model_validate({})
    assert dataset.class_names(Path("data")) == ["n01", "n03"]
    assert dataset.missing_classes(Path("data")) == 98


def test_an_image_whose_xmp_is_not_utf_8_as_one_of_imagenets():
    Image.new("RGB", (8, 8), "white").save(file := io.BytesIO(), "JPEG")
    xmp = b"http://ns.adobe.com/xap/1.0/\0<x>\xa8</x>"
    content = file.getvalue()
    content = content[:2] + b"\xff\xe1" + (len(xmp) + 2).to_bytes(2) + xmp + content[2:]
    assert InputFormat(8, 8).read(content)[0].min() == 255


@pytest.mark.parametrize("top", ["core50/core50_128x128", "core50_128x128"])
def test_core50_in_its_archives_folder_with_its_domains_pooled(top, monkeypatch):
    monkeypatch.setattr(DATASETS["core50"], "classes", 4)
    for session in range(1, 12):
        write_images(f"data/{top}/s{session}", ["o1", "o2", "o3", "o4"], 1, seed=session)
    keys = {"dataset": "core50", "image_size": 8, "convnet_type": "mlp", "num_workers": 0}
    config = tiny("wa", **keys, init_cls=2, increment=1, max_classes=None)
    results = train(config)
    assert results["classes_seen"] == [2, 3, 4] and results["phases"][0]["images"] == 2 * 8
    assert flad.report(formats="none").table[0]["benchmark"].startswith("CORe50 B2 Inc1")


@pytest.mark.parametrize("depth", [1, 2])
def test_office_home_with_the_lists_of_its_archive(depth, monkeypatch):
    monkeypatch.setattr(DATASETS["officehome"], "classes", 2)
    top = Path("data", *["OfficeHomeDataset_10072016"] * depth)
    for seed, domain in enumerate(("Art", "Clipart", "Product", "Real World")):
        write_images(top / domain, ["Alarm_Clock", "Bike"], 4, seed=seed)
    (top / "ImageInfo.csv").write_text("Art,Alarm_Clock,0.png")
    (top / "imagelist.txt").write_text("Art/Alarm_Clock/0.png")
    dataset = DATASETS["officehome"].model_validate({"image_size": 8})
    assert dataset.class_names(Path("data")) == ["Alarm_Clock", "Bike"]
    content = dataset.read(Path("data"))
    assert len(content.train.labels) + len(content.test.labels) == 32


def test_domainnet_by_its_lists_of_which_one_lacks_a_class(monkeypatch):
    monkeypatch.setattr(DATASETS["domainnet"], "classes", 2)
    names, dataset = ["aircraft_carrier", "t-shirt"], DATASETS["domainnet"].model_validate({})
    for seed, domain in enumerate(dataset.domain_order):
        write_images(f"data/domainnet/{domain}", names, 3, seed=seed)
        for part, numbers in (("train", (0, 1)), ("test", (2,))):
            listed = names[:1] if (domain, part) == ("painting", "train") else names
            lines = (f"{domain}/{c}/{n}.png {names.index(c)}\n" for c in listed for n in numbers)
            Path(f"data/domainnet/{domain}_{part}.txt").write_text("".join(lines))
    assert dataset.class_names(Path("data")) == names
    content = dataset.read(Path("data"))
    assert np.bincount(content.origins[0]).tolist() == [4, 4, 2, 4, 4, 4]
    assert all(file.endswith("2.png") for file in content.test.images.files)


@pytest.mark.parametrize("unpacked", [[], WNIDS[:1]])
def test_imagenets_inner_archives_are_named_if_they_are_still_packed(unpacked, capsys):
    write_images(train_folder := Path("data/imagenet1000/train"), unpacked, 1)
    train_folder.mkdir(parents=True, exist_ok=True)
    for name in WNIDS:
        (train_folder / f"{name}.tar").touch()
    config = write_config(tiny(dataset="imagenet1000", max_classes=1, increment=1))
    for flag in (["--dry-run"], []):
        code, _, error = cli(capsys, "--config", config, *flag)
        assert code == 2 and "are still archives" in error


def test_an_archive_in_medmnists_form():
    arrays = {}
    for seed, part in enumerate(("train", "val", "test")):
        images = [coloured_images(label, 3 + seed, seed=seed)[..., 0] for label in (0, 1)]
        arrays[f"{part}_images"] = np.concatenate(images)
        arrays[f"{part}_labels"] = np.repeat([[0], [1]], 3 + seed, 0).astype(np.uint8)
    np.savez("med.npz", **arrays)
    content = DATASETS["npz"].model_validate({"data_path": "med.npz"}).read(Path())
    assert np.array_equal(content.test.images[..., 0], arrays["test_images"])
    assert content.train.labels.tolist() == [0, 0, 0, 1, 1, 1]


def test_sd_loras_own_file_plans_sgd_without_decay():
    file = PYCIL | {"model_name": "sdlora", "dataset": "imagenetr", "filepath": "out/"}
    file |= {"backbone_type": "vit_base_patch16_224", "optimizer": "adam", "scheduler": "constant"}
    file |= {"epochs": 8, "milestones": [900], "lrate_decay": 0, "weight_decay": 0.01}
    file |= {"init_epoch": 8, "init_milestones": [4], "init_lr_decay": 0.5}
    config = load_config(file)
    first, later = config.options.initial_schedule(), config.options.main_schedule()
    assert config.optimizer.options.base == "sgd" and later.weight_decay == 0
    assert (first.factor(7), later.factor(7)) == (0.5, 1)
    assert config.settings.convnet_type.endswith("augreg2_in21k_ft_in1k")


def test_infloras_lamb_is_its_own_in_its_file_and_c_flats_after_it():
    file = PYCIL | {"model_name": "InfLoRA", "dataset": "cifar100", "data_path": "data/"}
    file |= {"net_type": "sip", "optim": "adam", "lamb": 0.9, "lame": 0.99, "EPSILON": 1e-8}
    config = load_config(file, [("cflat", True), ("lamb", 0.3)])
    assert (config.options.first_share, config.options.last_share) == (0.9, 0.99)
    assert config.optimizer.rule.lamb == 0.3 and config.settings.dataset == "cifar224"


def test_imagenet_by_caffes_lists_has_the_order_of_its_folders():
    write_imagenet(folder := Path("data/imagenet1000"))
    (folder / "train.txt").write_text("n01/0.png 9\nn02/0.png 10")
    lines = (f"ILSVRC2012_val_{n:08}.JPEG {label}" for n, label in ((1, 10), (2, 9), (3, 9)))
    (folder / "val.txt").write_text("\n".join(lines))
    (folder / "test.txt").write_text("ILSVRC2012_test_00000001.JPEG 0")
    assert list(listed_for_test("imagenet1000").items()) == [("n01", [2, 3]), ("n02", [1])]


def test_a_sweeps_dry_run_warns_of_missing_data(caplog):
    base = tiny(dataset="imagenet100", convnet_type="mlp", hidden_sizes=[2], image_size=8)
    flad.sweep(write_config({"base": base, "axes": {"seed": [1, 2]}}), dry_run=True)
    assert caplog.text.count("ImageNet cannot be downloaded") == 1
