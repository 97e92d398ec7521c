"""The published data sets, from small files in their formats and a server on this machine."""

import functools
import gzip
import hashlib
import http.server
import os
import pickle
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import coloured_images, learner_of, tiny, train, write_images
from PIL import Image, ImageOps
from torch.nn import functional as F
from torchvision import transforms

from flad import InputError
from flad.runner.config.resolution import load_config
from flad.runner.training.plan import new_learner
from flad.runner.training.run_data import load_data
from flad.utils.data import DATASETS
from flad.utils.data.image_files import InputFormat
from flad.utils.data.samples import Source
from flad.utils.data.sets import cifar
from flad.utils.data.sets.download import Remote
from flad.utils.data.transform import Transform

PICTURES = np.random.default_rng(0).integers(0, 256, (100, 32, 32, 3), dtype=np.uint8)


def data_of(**changes):
    return load_data(load_config(tiny(**changes)), Path("data"))


def backbone_of(**changes):
    config = load_config(tiny(**changes))
    return new_learner(config, config.dataset.input_format(Path("data"))).new_backbone()


def write_cifar100(folder):
    folder.mkdir(parents=True)
    split = {
        b"data": PICTURES.transpose(0, 3, 1, 2).reshape(100, -1),
        b"fine_labels": [*range(100)],
    }
    meta = {"fine_label_names": [f"c{n}" for n in range(100)]}
    for name, content, protocol in (("train", split, 2), ("test", split, 5), ("meta", meta, 4)):
        (folder / name).write_bytes(pickle.dumps(content, protocol))


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("site").mkdir()
    handler = functools.partial(
        http.server.SimpleHTTPRequestHandler, directory=Path("site").resolve()
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


def test_cifar_is_downloaded_once_and_read_pixel_for_pixel(server, monkeypatch):
    write_cifar100(Path("cifar-100-python"))
    with tarfile.open("site/c.tar.gz", "w:gz") as tar:
        tar.add("cifar-100-python")
    md5 = hashlib.md5(Path("site/c.tar.gz").read_bytes()).hexdigest()
    monkeypatch.setattr(cifar.CIFAR100, "remote", Remote(f"{server}/c.tar.gz", md5))
    dataset = DATASETS["cifar100"]()
    dataset.download(Path("data"))
    Path("site/c.tar.gz").unlink(), Path("data/c.tar.gz").unlink()
    for part in ("train", "test"):
        assert np.array_equal(dataset.load(Path("data"), part).images, PICTURES)
    assert data_of(dataset="cifar100", max_classes=2).layout.class_names == ["c68", "c56"]


def test_a_cifar_pickle_cannot_run_code():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    Path("batch").write_bytes(pickle.dumps({"data": Payload()}))
    with pytest.raises(InputError, match="asks to run"):
        cifar.read_pickle(Path("batch"), "data")
    assert not Path("ran").exists()


def test_a_python_2_pickle_is_read():
    # {"data": uint8([200, 1])} as Python 2 wrote it: byte strings, and NumPy's old module name.
    Path("batch").write_bytes(
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x02\x85cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff"
        b"\xff\xffK\x00tb\x89U\x02\xc8\x01tbs."
    )
    assert cifar.read_pickle(Path("batch"), "data")[0].tolist() == [200, 1]


def test_mnist_is_read_packed_or_not_and_rotated_as_torchvision_does():
    raw, images = Path("MNIST/raw"), PICTURES[:10, :28, :28, 0]
    raw.mkdir(parents=True)
    for name, array in (("images-idx3", images), ("labels-idx1", np.arange(10, dtype=np.uint8))):
        content = (
            bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
        )
        (raw / f"train-{name}-ubyte").write_bytes(content)
        (raw / f"t10k-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    dataset = DATASETS["rotated_mnist"]()
    for part in ("train", "test"):
        assert np.array_equal(dataset.load(Path(), part).images[..., 0], images)
    for domain, angle in enumerate([0, 160, 80]):
        expected = transforms.functional.rotate(Image.fromarray(images[3]), angle)
        assert np.array_equal(dataset.in_domain(images[..., None], domain)[3, ..., 0], expected)
    shuffled = DATASETS["permuted_mnist"]().in_domain(images[..., None], 1).reshape(10, -1)
    assert sorted(map(tuple, shuffled.T)) == sorted(map(tuple, images.reshape(10, -1).T))
    assert not np.array_equal(shuffled, images.reshape(10, -1))


def test_digits_split_is_stratified_and_never_flipped():
    dataset = DATASETS["digits"]()
    train_counts, test_counts = (
        np.bincount(dataset.load(Path(), p).labels) for p in ("train", "test")
    )
    assert np.allclose(test_counts / (train_counts + test_counts), 0.2, atol=0.005)
    assert train_counts.sum() == dataset.shape(Path()).train_size and not dataset.flip


def test_tiny_imagenet_in_its_official_layout():
    root, lines = Path("data/tiny-imagenet-200"), []
    (root / "val/images").mkdir(parents=True)
    for label, name in enumerate(["n01", "n02"]):
        write_images(root / "train" / name, ["images"], 4, label, size=64)
        (root / "train" / name / f"{name}_boxes.txt").write_text("boxes")
        image = Image.fromarray(coloured_images(label, 1, 64)[0])
        image.convert("L" if label == 0 else "RGB").save(root / f"val/images/val_{1 - label}.JPEG")
        lines.append(f"val_{1 - label}.JPEG\t{name}\t0\t0\t9\t9")
    (root / "val/val_annotations.txt").write_text("\n".join(lines))
    images, labels = DATASETS["tinyimagenet"]().load(Path("data"), "test")
    assert labels.tolist() == [0, 1] and images[0].mean() < 70 < images[1, ..., 0].mean()
    assert backbone_of(dataset="tinyimagenet").stem.conv.kernel_size == (3, 3)
    small = data_of(dataset="tinyimagenet", max_classes=None, shuffle=False, image_size=32)
    assert abs(small.test.images - images.reshape(2, 32, 2, 32, 2, 3).mean((2, 4))).max() <= 1


def test_imagenet_is_streamed_with_the_usual_transforms():
    for part in ("train", "val"):
        write_images(f"data/imagenet100/{part}", ["n1", "n2"], 2, size=40)
    keys = {"dataset": "imagenet100", "max_classes": 2, "num_workers": 0, "steps": 1}
    results = train(tiny(**keys, convnet_type="mlp", hidden_sizes=[2], image_size=16))
    assert learner_of(results).network.backbone.layers[1].in_features == 3 * 16 * 16
    assert backbone_of(**keys).stem[0].conv.kernel_size == (7, 7)
    input_format, image = (
        DATASETS["imagenet100"]().input_format(Path()),
        Image.fromarray(PICTURES[0]).resize((403, 300)),
    )
    expected = transforms.CenterCrop(224)(transforms.Resize(256)(image))
    assert np.array_equal(input_format.apply(image), expected)
    assert np.array_equal(input_format.apply(image, 0.3), input_format.apply(image, 0.3))
    assert not np.array_equal(input_format.apply(image, 0.3), input_format.apply(image, 0.4))
    assert InputFormat(8, 8, channels=1).apply(image).shape == (8, 8, 1)


def test_batch_augmentation_equals_torchvisions_image_by_image():
    mean, std, draws = [0.5, 0.4, 0.3], [0.2, 0.3, 0.4], torch.rand(100, 4)
    batch = Transform(mean, std, 4, True, 0.25)(torch.tensor(PICTURES), draws)
    for pixels, (down, across, flip, light), ours in zip(
        PICTURES, draws.tolist(), batch, strict=True
    ):
        top, left = int(down * 9), int(across * 9)
        image = ImageOps.expand(Image.fromarray(pixels), 4).crop((left, top, left + 32, top + 32))
        image = transforms.PILToTensor()(ImageOps.mirror(image) if flip < 0.5 else image)
        # On a tensor, since the rounding of a Pillow image depends on Pillow's version.
        image = transforms.functional.adjust_brightness(image, 0.75 + light / 2)
        expected = transforms.Normalize(mean, std)(image / 255)
        assert (
            (ours - expected).abs() > 1e-5
        ).float().mean() < 0.02  # Rounding may differ at ties.


def test_a_stream_covers_each_pass_once_and_can_be_rejoined():
    source = Source(PICTURES, np.arange(100), Transform([0], [1]), torch.device("cpu"))
    samples = source.select(np.arange(10, 20))
    whole = list(samples.source.fetch(samples.requests(4, (1,), stop=6)))
    passes = [torch.cat([raw.labels for raw in whole[i : i + 3]]).tolist() for i in (0, 3)]
    assert sorted(passes[0]) == sorted(passes[1]) == [*range(10, 20)] and passes[0] != passes[1]
    torch.testing.assert_close(
        list(samples.source.fetch(samples.requests(4, (1,), 2, 6))), whole[2:]
    )
    assert [
        len(raw.labels)
        for raw in samples.source.fetch(samples.requests(4, (1,), stop=5, full_batches=True))
    ] == [4] * 5


def test_image_size_shrinks_by_averaging_and_enlarges_bilinearly():
    write_cifar100(Path("data/cifar-100-python"))
    keys = {"dataset": "cifar100", "shuffle": False}
    small, large, native = (data_of(**keys, image_size=side) for side in (8, 64, 32))
    means = PICTURES[:6].reshape(6, 8, 4, 8, 4, 3).mean((2, 4))
    planes = torch.tensor(PICTURES[:6]).permute(0, 3, 1, 2).float()
    enlarged = F.interpolate(planes, 64, mode="bilinear").permute(0, 2, 3, 1).numpy()
    for data, expected in ((small, means), (large, enlarged)):
        # Pillow rounds after each of its two passes.
        assert max(abs(part.images - expected).max() for part in (data.train, data.test)) <= 1
    assert np.array_equal(native.train.images, PICTURES[:6])
    # `predict` frames a file with the run's stored framing.
    assert np.array_equal(
        small.layout.input_format.apply(Image.fromarray(PICTURES[2])), small.test.images[2]
    )


def test_label_noise_redraws_a_seeded_share_of_the_training_labels_alone():
    def labels(data):
        return dict(zip(map(bytes, data.train.images), data.train.labels, strict=True))

    keys = {"max_classes": 4, "shuffle": False, "train_per_class": None, "test_per_class": None}
    clean = data_of(**keys)
    noisy, again, other = (data_of(**keys, label_noise=0.4, seed=seed) for seed in (1, 1, 2))
    truth, drawn = labels(clean), labels(noisy)
    assert drawn == labels(again) != labels(other) and drawn.keys() == truth.keys()
    # One draw in four gives the true class again. The spread of this share is 0.011.
    assert np.mean([drawn[key] != truth[key] for key in truth]) == pytest.approx(0.3, abs=0.035)
    assert np.array_equal(noisy.train.tasks, noisy.train.labels // 2)
    assert np.array_equal(noisy.test.images, clean.test.images)
    assert np.array_equal(noisy.test.labels, clean.test.labels)
