"""A mask for each sample, from a batch or a file, against a linear model's least perturbation within it."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import flashover
from flashover.attacks import FGSM
from flashover.datamodules import Arrays
from flashover.errors import InputError
from flashover.evaluation.tensors import TensorAttacker
from tests.support import cli, linear_problem, only, rows


@pytest.fixture
def problem():
    model, inputs, labels = linear_problem(classes=2, samples=6, shape=(3, 4, 5))
    free, weight = torch.rand(6, 1, 4, 5) < 0.6, (model[1].weight[0] - model[1].weight[1]).detach()
    margins = model(inputs).detach().diff().abs()[:, 0]
    exact = margins / (free.expand_as(inputs).flatten(1) * weight).norm(1, dim=1)
    return model, inputs, labels, free, exact.tolist()


@pytest.mark.parametrize("form", ["setting", "usual name", "named"])
def test_audit_keeps_each_sample_to_its_own_mask(form, problem):
    model, inputs, labels, free, exact = problem
    data, options = {
        "setting": ((inputs, labels), {"mask": free}),
        "usual name": ([{"attack_mask": free[n::2], "a": inputs[n::2], "b": labels[n::2]} for n in (0, 1)], {}),
        "named": ([(inputs, labels, free[:, 0].float())], {"mask_key": 2}),
    }[form]
    found = flashover.audit(model, data, out="run", save_examples=True, progress=False, **options)
    order = [0, 2, 4, 1, 3, 5] if form == "usual name" else list(range(6))
    assert found.distances == pytest.approx([exact[n] for n in order], rel=0.01, abs=1e-4)
    changed = load_file(only("run", "examples.safetensors"))["adversarial"] != inputs[order]
    assert not (changed & ~free[order]).any()
    assert "L∞ (own masks)" in repr(found)


@pytest.mark.slow
def test_masks_saved_as_pictures_beside_images_with_their_channels_last(problem):
    model, inputs, labels, free, exact = problem
    torch.save(model.state_dict(), "net.pt")
    with open("nets.py", "w") as file:
        file.write("from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(60, 2))")
    np.savez("data.npz", x=inputs.permute(0, 2, 3, 1), y=labels, attack_mask=255 * free[:, 0].byte())
    data = "--data=Arrays", "--data.root=data.npz", "--data.images=true"
    root = cli("test", "--model.network=nets.py:net@net.pt", *data, "--attacks+=MinimumNorm", "--attacks.norm=linf")
    found = [float(row["distance"]) for row in rows(only(root, "samples.csv"))]
    assert found == pytest.approx(exact, rel=0.01, abs=1e-4)
    fitted = cli("fit", "--model.network=nets.py:net", *data, "--data.val_share=0.4", "--trainer.max_epochs=1")
    assert only(fitted, "last.ckpt").is_file()  # masks do not get in the way of training


def test_masks_that_do_not_fit_are_refused(problem):
    model, inputs, labels, free, _ = problem
    masked = {"x": inputs, "y": labels, "attack_mask": free}
    for attack, batches, message in (
        (FGSM(0.1), [masked | {"attack_mask": free[:2]}], "one for each input"),
        (FGSM(0.1), [masked | {"attack_mask": free / 2}], "must be true or 1"),
        (FGSM(0.1), [masked, (inputs, labels)], "Only some"),
        (FGSM(0.1, mask=free), [(inputs, labels)], "shared by all"),
    ):
        with pytest.raises(InputError, match=message):
            list(map(TensorAttacker(attack, model, torch.device("cpu")).split, batches))
    np.savez("split.npz", x_test=inputs, y_test=labels, attack_mask=free)
    with pytest.raises(InputError, match="must be called attack_mask_test"):
        Arrays("split.npz").test_dataloader()
