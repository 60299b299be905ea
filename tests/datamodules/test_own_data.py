import numpy as np
import pytest
import torch
from PIL import Image

from flashover.datamodules import Arrays, ImageFolder, MNISTSample
from flashover.datamodules.class_folders import match_classes
from flashover.errors import InputError
from flashover.networks.hub import imagenet_names
from flashover.runs.images import read_image
from tests.support import board, cli, only, rows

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
    assert len(rows(only(tested, "samples.csv"))) == 70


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
