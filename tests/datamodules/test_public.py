import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision

from flashover.datamodules import CIFAR10, CIFAR100, MNIST, FashionMNIST, MNISTSample
from flashover.datamodules.tensors import AugmentedImages, Images
from flashover.digests import digest
from flashover.errors import InputError


def test_the_split_is_seeded_and_the_parts_are_apart():
    data = MNISTSample(val_share=0.1)
    parts = [{digest(image) for image in part.images} for part in (data.train_set, data.val_set, data.test_set)]
    assert [len(part) for part in parts] == [4500, 500, 1000]
    assert len(set.union(*parts)) == 6000
    assert torch.equal(data.val_set.labels, MNISTSample(val_share=0.1).val_set.labels)
    assert not torch.equal(data.val_set.labels, MNISTSample(val_share=0.1, seed=1).val_set.labels)


def test_each_image_gets_its_own_crop_and_flip():
    image = torch.randint(256, (3, 8, 8), dtype=torch.uint8)
    source = Images(image.expand(400, -1, -1, -1), torch.zeros(400))
    data = AugmentedImages(source, torch.device("cpu"), shift=1, flip=True, padding="reflect", seed=0)
    padded = F.pad(image / 255, (1, 1, 1, 1), "reflect")
    crops = [padded[:, y : y + 8, x : x + 8] for y in range(3) for x in range(3)]
    first = data.__getitems__(range(400))[0]
    assert {digest(view) for view in first} == {digest(view) for crop in crops for view in (crop, crop.flip(2))}
    assert torch.equal(data[7][0], first[7])
    data.set_epoch(1)
    assert not torch.equal(data.__getitems__(range(400))[0], first)


@pytest.mark.parametrize("kind", [MNIST, FashionMNIST, CIFAR10, CIFAR100])
def test_offline_with_no_data_says_what_to_put_where(kind, tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr(kind.source, "download", offline)
    with pytest.raises(InputError, match=f"Put .* in {tmp_path}/"):
        kind(tmp_path).prepare_data()


def test_fashion_mnist_reads_a_torchvision_root(tmp_path):
    raw = tmp_path / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(np.array([2051, 2, 28, 28], ">i4").tobytes() + b"\xff" * 1568)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(np.array([2049, 2], ">i4").tobytes() + b"\x03\x09")
    images, labels = next(iter(FashionMNIST(tmp_path).test_dataloader()))
    assert (images.shape, images.min(), labels.tolist()) == ((2, 1, 28, 28), 1, [3, 9])


def test_binary_cifar_is_read_and_a_cut_file_refused(tmp_path):
    path = tmp_path / "cifar-10-batches-bin" / "test_batch.bin"
    path.parent.mkdir()
    path.write_bytes(bytes([7, *[255] * 1024, *[0] * 2048]))
    image, label = CIFAR10(tmp_path).test_set[0]
    assert (label, image.mean((1, 2)).tolist()) == (7, [1, 0, 0])
    path.write_bytes(b"\0" * 3000)
    with pytest.raises(InputError, match="cut off"):
        CIFAR10(tmp_path).prepare_data()


def test_both_official_layouts_of_cifar_100_give_the_fine_classes(tmp_path, monkeypatch):
    pixels, coarse, fine = (
        np.random.default_rng(0).integers(256, size=(3, 3072), dtype=np.uint8),
        [4, 1, 13],
        [0, 1, 99],
    )
    binary, python = tmp_path / "b" / "cifar-100-binary", tmp_path / "p" / "cifar-100-python"
    for folder in (binary, python):
        folder.mkdir(parents=True)
    np.column_stack([coarse, fine, pixels]).astype(np.uint8).tofile(binary / "test.bin")
    (python / "test").write_bytes(pickle.dumps({"data": pixels, "coarse_labels": coarse, "fine_labels": fine}))
    (python / "meta").write_bytes(pickle.dumps({"fine_label_names": list(CIFAR100.class_names)}))
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)  # the real files' checksums
    for folder in (binary, python):
        data = CIFAR100(folder.parent)
        assert np.array_equal(data.test_set.images.flatten(1), pixels)
        assert [data.class_names[label] for label in data.test_set.labels] == ["apple", "aquarium_fish", "worm"]


def test_the_sample_and_the_full_mnist_are_torchvisions(data_root):
    image, label = torchvision.datasets.MNIST(data_root, False, torchvision.transforms.ToTensor(), download=True)[999]
    for data in (MNIST(data_root), MNISTSample()):
        assert torch.equal(data.test_set[999][0], image)
        assert data.test_set[999][1] == label


def test_full_cifar_has_its_published_statistics(data_root):
    train = CIFAR10(data_root, val_share=0).train_set
    assert train.labels.bincount().tolist() == [5000] * 10
    assert (train.images.float().mean((0, 2, 3)) / 255).tolist() == pytest.approx([0.4914, 0.4822, 0.4465], abs=1e-3)
