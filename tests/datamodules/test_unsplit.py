"""One file or folder serves for both `fit` and `test`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from flashover.callbacks import LastCheckpoint
from flashover.cli import main
from flashover.datamodules import Arrays, ImageFolder
from flashover.errors import InputError
from flashover.lightning_modules import Victim
from flashover.networks import load_network
from tests.support import REPOSITORY, cli, only, rows, trainer


def save(kind, name, count=100, seed=0):
    """Sample n starts with the pixel n, which tells it from the others."""
    images = np.random.default_rng(seed).integers(256, size=(200, 4, 4), dtype=np.uint8)[:count]
    images[:, 0, 0], labels = np.arange(count), np.arange(count) % 2
    if kind is Arrays:
        np.savez(f"{name}.npz", x=images, y=labels)
        return f"{name}.npz"
    for n, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(name, str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(name, str(label), f"{n}.png"))
    return name


def data(kind, root, **settings):
    return kind(root, **settings, **({"channels": 1} if kind is ImageFolder else {}))


def samples(loader):
    return {round(255 * float(image[0, 0, 0])) for images, _ in loader for image in images}


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 2))


def seen_in_a_test(victim, source, **options):
    trainer(logger=False).test(victim, source, verbose=False, **options)
    return samples(source.test_dataloader())


@pytest.mark.parametrize("kind", [Arrays, ImageFolder])
def test_a_model_is_never_tested_on_what_it_was_trained_on(kind):
    root, last, victim = save(kind, "own"), LastCheckpoint(), Victim(network())
    trainer(".", last, max_epochs=1).fit(victim, source := data(kind, root))
    held_out = set(range(100)) - samples(source.train_dataloader()) - samples(source.val_dataloader())
    assert len(held_out) == 10

    assert seen_in_a_test(victim, source) == held_out
    assert seen_in_a_test(Victim(victim.network), data(kind, root, seed=1, test_share=0.5)) == held_out
    assert seen_in_a_test(Victim(network()), data(kind, root), ckpt_path=last.path) == held_out
    assert seen_in_a_test(Victim(network(), weights=last.path), data(kind, root)) == held_out
    assert seen_in_a_test(Victim.load_from_checkpoint(last.path), data(kind, root)) == held_out
    (handed_back := Victim(network())).load_state_dict(victim.state_dict())
    assert seen_in_a_test(handed_back, data(kind, root)) == held_out
    grown = seen_in_a_test(Victim(load_network(last.path)), data(kind, save(kind, "moved_and_grown", 150)))
    assert grown & set(range(100)) == held_out

    assert seen_in_a_test(Victim(network()), source) == set(range(100))
    assert seen_in_a_test(victim, data(kind, save(kind, "own", seed=1))) == set(range(100))


@pytest.mark.parametrize("kind", [Arrays, ImageFolder])
def test_loaders_taken_by_hand_do_not_overlap_and_nothing_left_is_refused(kind):
    source = data(kind, root := save(kind, "own"))
    assert len(samples(source.test_dataloader())) == 100
    trained_on = samples(source.train_dataloader())
    assert len(tested := samples(source.test_dataloader())) == 10
    assert tested.isdisjoint(trained_on)
    (source := data(kind, root, test_share=0)).train_dataloader()
    with pytest.raises(InputError, match="trained on all"):
        source.test_dataloader()


@pytest.mark.slow
def test_fit_then_test_on_the_command_line():
    own = "--data=Arrays", f"--data.root={save(Arrays, 'own')}"
    shape = "--model.network=FCNet", "--model.network.input_shape=[1,4,4]"
    last = only(cli("fit", *shape, *own, "--trainer.max_epochs=1"), "last.ckpt")
    shutil.copy("own.npz", "copy.npz")
    root = cli("test", f"--ckpt_path={last}", "--data.root=copy.npz", "--attacks+=FGSM", "--attacks.eps=0", root="test")
    assert len(rows(only(root, "samples.csv"))) == 10
    main(["transfer", f"--targets=model={last}", f"--sources=model={last}", "--eps=0.5", "--device=cpu"])
    assert {len(rows(path)) for path in Path("transfer").rglob("samples.csv")} == {10}


@pytest.mark.parametrize("kind", [Arrays, ImageFolder])
def test_a_checkpoint_of_format_1_is_tested_on_its_validation_share_and_resumes_with_its_split(kind):
    stored = json.loads((REPOSITORY / "tests" / "format_1" / "descriptions.json").read_text())["hub_model"]
    root = Path(save(kind, "own")).absolute()
    stored["data"]["init_args"] |= {"root": str(root), "seed": 3}
    torch.save({"flashover": stored, "state_dict": network().state_dict(prefix="network.")}, "old.ckpt")
    # That release shuffled the rows, or the sorted files, and validated on the first 5%.
    order = range(100) if kind is Arrays else [int(path.stem) for path in sorted(root.glob("*/*"))]
    validation = {order[n] for n in torch.randperm(100, generator=torch.Generator().manual_seed(3))[:5]}
    victim, source = Victim(load_network("old.ckpt", network())), data(kind, root, seed=3)
    assert seen_in_a_test(victim, source) == validation
    assert samples(source.train_dataloader()) == set(range(100)) - validation
