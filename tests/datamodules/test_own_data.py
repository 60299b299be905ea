import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from flashover.attacks import PGD
from flashover.callbacks import AttackCallback
from flashover.datamodules import Arrays, ImageFolder, MNISTSample
from flashover.datamodules.class_folders import match_classes
from flashover.errors import InputError
from flashover.images import read_image
from flashover.lightning_modules import Victim
from flashover.networks.hub_sources import imagenet_names
from tests.support import board, cli, only, rows, trainer

PIXELS = (np.arange(48, dtype=np.uint8) * 5).reshape(6, 8)


def rotated():
    image, exif = Image.fromarray(PIXELS).transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[0x0112] = 6
    return image, {"exif": exif}


@pytest.mark.parametrize(
    "make",
    [
        *(lambda mode=mode: (Image.fromarray(PIXELS).convert(mode), {}) for mode in ("L", "RGB", "RGBA", "LA", "P")),
        lambda: (Image.fromarray(PIXELS.astype(np.uint16) * 257), {}),
        rotated,
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_every_way_of_saving_an_image_reads_the_same(make, channels, tmp_path):
    image, options = make()
    image.save(tmp_path / "a.png", **options)
    assert torch.equal(
        read_image(tmp_path / "a.png", channels, (6, 8)), torch.from_numpy(PIXELS).expand(channels, 6, 8)
    )


def save_digits(root, name=str, count=60):
    data = MNISTSample().test_set
    for n in range(count):
        folder = root / name(int(data.labels[n]))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(data.images[n, 0].numpy()).resize((28 + 28 * (n % 2),) * 2).save(
            folder / f"ü{n}.{'PNG' if n % 3 else 'bmp'}"
        )
    (root / "README.txt").write_text("stray")
    (folder / "._ü0.png").write_text("left by macOS")


@pytest.mark.slow
def test_a_folder_by_class_is_tested_trained_on_and_remembered(checkpoint, tmp_path, capsys):
    words = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    save_digits(tmp_path / "numbered")
    save_digits(tmp_path / "named", words.__getitem__, 70)
    for root, more in (("numbered", []), ("named", [f"--data.classes={words}"])):
        run = cli(
            "test", f"--ckpt_path={checkpoint}", "--data=ImageFolder", f"--data.root={root}", *more, root=f"{root}_run"
        )
        assert board(only(run, "version_0")).Scalars("test/accuracy")[0].value > 0.9
    with pytest.raises(SystemExit):
        cli("test", f"--ckpt_path={checkpoint}", "--data=ImageFolder", "--data.root=named")
    assert "cannot be matched" in capsys.readouterr().err

    fitted = cli(
        "fit", "--model.network=FCNet", "--data=ImageFolder", "--data.root=named", "--trainer.max_epochs=1", root="fit"
    )
    tested = cli(
        "test", f"--ckpt_path={only(fitted, 'last.ckpt')}", "--attacks+=FGSM", "--attacks.eps=0.1", root="again"
    )
    assert len(rows(only(tested, "samples.csv"))) == 7


def test_a_corrupt_image_and_an_empty_folder_are_named(tmp_path):
    with pytest.raises(InputError, match="no images"):
        ImageFolder(tmp_path).test_dataloader()
    save_digits(tmp_path, count=3)
    (tmp_path / "7" / "bad.jpg").write_text("no image")
    with pytest.raises(InputError, match=r"bad\.jpg cannot be read"):
        list(ImageFolder(tmp_path, size=8).test_dataloader())


def test_folders_are_matched_to_imagenet_by_name_synonym_or_id():
    folders = ["Golden_Retriever", "n01440764", "Carassius auratus"]
    assert match_classes(folders, imagenet_names(), 1000, False)[0] == dict(zip(folders, (207, 0, 1), strict=True))
    for ambiguous_or_unknown in ("crane", "dog"):
        with pytest.raises(InputError, match=ambiguous_or_unknown):
            match_classes(["tench", ambiguous_or_unknown], imagenet_names(), 1000, False)


def test_folders_numbered_from_one_are_not_shifted_silently():
    with pytest.raises(InputError, match="cannot be matched"):
        match_classes(["1", "2", "3"], None, 3, False)


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.transpose(0, 2, 3, 1), lambda x: x / 255])
def test_arrays(layout):
    images = np.random.default_rng(0).integers(256, size=(5, 3, 6, 6), dtype=np.uint8)
    np.savez("a.npz", x=layout(images), y=np.arange(5)[:, None])
    inputs, labels = next(iter(Arrays("a.npz").test_dataloader()))
    assert torch.allclose(inputs, torch.from_numpy(images) / 255)
    assert labels.tolist() == [0, 1, 2, 3, 4]
    np.savez("b.npz", data=images)
    with pytest.raises(InputError, match="expected x and y"):
        Arrays("b.npz").test_dataloader()


def save_image(path, value=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (4, 4), value).save(path, None if Path(path).suffix else "PNG")


def served(loader):
    return sorted((round(255 * float(x.max())), int(y)) for batch in loader for x, y in zip(*batch, strict=True))


@pytest.mark.parametrize(
    ("train", "held"), [("train", "valid"), ("Training", "Validation"), ("train", "dev"), ("seg_train", "seg_test")]
)
def test_splits_under_their_usual_names_are_no_classes(train, held):
    for value, path in enumerate([f"{train}/cat", f"{train}/dog", f"{held}/cat", f"{held}/dog"]):
        save_image(f"root/{path}/a.png", value)
    data = ImageFolder("root")
    assert served(data.train_dataloader()) == [(0, 0), (1, 1)]
    assert served(data.test_dataloader()) == [(2, 0), (3, 1)]
    assert data.class_names == ["cat", "dog"]


@pytest.mark.parametrize("classes", [["bus", "train"], ["invalid", "valid"], ["control", "test"]])
def test_a_class_may_have_the_name_of_a_split(classes):
    for value, name in enumerate(classes):
        save_image(f"root/{name}/a.png", value)
    assert served(ImageFolder("root").test_dataloader()) == [(0, 0), (1, 1)]


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["cat/a.png", "b.png"], r"1 of the 2 images .* no class folder \(b.png\)"),
        (["train/a.png", "valid/b.png"], "no class folder"),
        (["train/cat/a.png", "holdout/cat/a.png"], "If these are splits"),
        (["val/cat/a.png", "valid/cat/a.png"], "two folders for one split"),
    ],
)
def test_a_layout_that_would_lose_or_mislabel_images_is_refused(paths, cause):
    for path in paths:
        save_image(f"root/{path}")
    with pytest.raises(InputError, match=cause):
        ImageFolder("root").test_dataloader()


def test_the_size_is_not_guessed_from_one_of_several():
    save_image("root/0/a.png")
    Image.new("L", (6, 5)).save("root/0/b.png")
    with pytest.raises(InputError, match=r"4×4 and 6×5\. Give --data.size"):
        ImageFolder("root").test_dataloader()
    assert next(iter(ImageFolder("root", size=3).test_dataloader()))[0].shape == (2, 3, 3, 3)


def test_no_image_vanishes_uncounted():
    for value, name in enumerate(["a.png", "b.tga", "c.jp2", "no_suffix"]):
        save_image(f"root/0/{name}", value)
    Path("root/0/d.npy").write_bytes(b"other data")
    with pytest.warns(UserWarning, match=r"1 files .* such as d\.npy"):
        assert served(ImageFolder("root").test_dataloader()) == [(value, 0) for value in range(4)]
    Path("root/0/e.HEIC").write_bytes(b"from a phone")
    with pytest.raises(InputError, match=r"e\.HEIC is in a format that cannot be read"):
        ImageFolder("root").test_dataloader()


def test_links_are_followed_but_never_round_a_loop():
    for value, path in enumerate(["root/0/a.png", "elsewhere/b.png", "beside.png"]):
        save_image(path, value)
    links = {"root/1": "elsewhere", "root/0/up": "root", "root/0/above": ".", "elsewhere/back": "root/0"}
    for link, target in links.items():
        Path(link).symlink_to(Path(target).absolute(), target_is_directory=True)
    assert served(ImageFolder("root").test_dataloader()) == [(0, 0), (1, 1)]


@pytest.mark.parametrize(
    "values",
    [np.float32(PIXELS / 255), np.float32(PIXELS), np.int32(PIXELS), np.int32(PIXELS) * 257, np.uint16(PIXELS) * 257],
    ids=["floats to 1", "floats to 255", "8 bits in 32", "16 bits in 32", "16 bits"],
)
def test_deep_tiffs_read_as_their_8_bit_originals(values):
    Image.fromarray(values).save("a.tif")
    assert torch.equal(read_image(Path("a.tif"), 1, None)[0], torch.from_numpy(PIXELS))


@pytest.mark.parametrize(
    "values",
    [np.float32(PIXELS) - 9, np.float32(PIXELS / 77), np.int32(PIXELS) << 20, np.uint16(PIXELS), PIXELS * np.nan],
    ids=["negative", "unknown units", "32 bits", "8 bits in 16", "NaN"],
)
def test_a_tiff_that_does_not_say_what_is_white_is_refused(values):
    Image.fromarray(values).save("a.tif")
    with pytest.raises(InputError, match="what is white"):
        read_image(Path("a.tif"), 1, None)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, batch_first=True)

    def forward(self, series):
        return self.lstm(series)[0].mean(1)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (Reader, (15, 4)),
        (lambda: nn.Sequential(nn.Conv1d(15, 3, 4), nn.Flatten()), (15, 4)),
        (lambda: nn.Sequential(nn.Conv2d(1, 3, (15, 4)), nn.Flatten()), (1, 15, 4)),
    ],
)
def test_series_and_grey_images_reach_the_model_as_it_takes_them(make, shape):
    network, series = make().eval(), 2 * torch.rand(20, 15, 4) - 1
    labels, attack = network(series.view(20, *shape)).argmax(1), PGD(0.02, steps=3, bounds=(-1, 1))
    np.savez("a.npz", x=series.numpy(), y=labels.numpy())
    found = trainer(".", AttackCallback(attack)).test(Victim(network), Arrays("a.npz"), verbose=False)[0]
    direct = attack(network, series.view(20, *shape), labels)
    assert found["test/accuracy"] == 1
    assert found["test/pgd/robust_accuracy"] == pytest.approx(float((~direct.success).float().mean()))


@pytest.mark.parametrize("text", [str, bytes])
def test_labels_that_are_names_are_matched_like_folders(text):
    np.savez("a.npz", x=np.zeros((3, 2), np.float32), y=np.array(["dog", "cat", "dog"]).astype(text))
    assert Arrays("a.npz", classes=["dog", "fox", "cat"]).test_set.labels.tolist() == [0, 2, 0]
    (data := Arrays("a.npz")).serve(nn.Linear(2, 2))
    with pytest.raises(InputError, match="cannot be matched"):
        data.test_dataloader()


@pytest.mark.parametrize("shape", [(10**6, 10**6), (10**5, 100), (2**62, 2**62)])
def test_an_array_that_claims_more_than_it_holds_is_refused(shape):
    np.savez("a.npz", y=np.zeros(3))
    with zipfile.ZipFile("a.npz", "a") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with pytest.raises(InputError, match=r"a\.npz is (damaged|not an)"):
        Arrays("a.npz").test_dataloader()
