import io
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import to_pil_image

import flashover
from flashover.attacks import PGD
from flashover.cli import main
from flashover.datamodules import MNISTSample
from flashover.errors import InputError
from flashover.lightning_modules import AdvExGAN
from flashover.lightning_modules.extraction.victims import load_victim
from flashover.networks import FlatGenerator
from flashover.networks.sources import open_model
from flashover.reports import progress
from flashover.reports.page import Report
from tests.support import Around, cli, exact_distances, linear_problem, only, rows, same_weights

NETS = """
from torch import nn
def linear(classes, features=64):
    return nn.Sequential(nn.Flatten(), nn.Linear(features, classes))
"""


@pytest.fixture
def problem():
    model, inputs, labels = linear_problem(classes=2, samples=12)
    distances = exact_distances(model, inputs, labels, "linf")
    return model, inputs, labels, distances, float(distances.sort().values[3:5].mean())


def test_one_call_gives_the_exact_figure_the_curve_and_the_page(problem):
    model, inputs, labels, distances, eps = problem
    found = flashover.audit(model, (inputs, labels), eps, "Linf", name="<Mine>", data_name="noise")
    assert (found.robust_accuracy.count, found.clean_accuracy.count) == (8, 12)
    assert found.accuracy_at(float(distances.sort().values[8:10].mean())).count == 3
    assert found.distances == pytest.approx(distances.tolist(), rel=0.01, abs=1e-4)
    assert "<h1>&lt;Mine&gt; on noise</h1>" in found.report("page.html").read_text(encoding="utf-8")
    assert "gets 8 of 12" in found._repr_html_()
    assert "<style" not in found._repr_html_()
    assert "Audit (" in json.loads(Path("page.json").read_text())["models"][0]["methods"]
    folder = found.folder
    del found
    assert not folder.exists()


@pytest.mark.parametrize("form", ["dataset", "generator", "function", "normalised"])
def test_models_and_data_come_in_any_usual_form(form, problem):
    model, inputs, labels, _, eps = problem
    arguments, options = {
        "dataset": ((model, TensorDataset(inputs, labels)), {}),
        "generator": ((model, iter(DataLoader(TensorDataset(inputs, labels), 5))), {}),
        "function": ((lambda x: model(x), (inputs.numpy(), labels.numpy())), {}),
        "normalised": (
            (Around(model, lambda x: x / 4 + 0.5), (4 * inputs - 2, labels)),
            {"mean": [0.5], "std": [0.25]},
        ),
    }[form]
    assert flashover.audit(*arguments, eps, curve_samples=0, **options).robust_accuracy.count == 8


def test_plain_pixels_are_not_taken_for_normalised_ones(problem):
    with pytest.raises(InputError, match=r"they lie in \[0, 1\]"):
        flashover.audit(problem[0], problem[1:3], 0.1, mean=[0.5], std=[0.25])


def test_flashovers_own_data_are_normalised_for_the_model(model):
    theirs = Around(model, lambda x: x / 4 + 0.5)
    found = flashover.audit(theirs, MNISTSample(), 0.9, curve_samples=0, max_samples=20, mean=[0.5], std=[0.25])
    assert found.clean_accuracy.count >= 18


def test_the_command_takes_a_python_file_and_a_flat_folder_and_shows_the_most_fragile(problem, capsys, monkeypatch):
    model, inputs, *_ = problem
    Path("nets.py").write_text(NETS)
    save_file(model.state_dict(), "net.safetensors")
    Path("flat").mkdir()
    inputs = (255 * inputs).round() / 255
    for number, image in enumerate(inputs):
        to_pil_image((255 * image).round().byte()).save(f"flat/{number}.png")
    captions = []
    monkeypatch.setattr("flashover.reports.pictures._wrapped", lambda text: captions.append(text) or [])
    main(["audit", "nets.py:linear(2)", "flat", "--weights=net.safetensors", "--channels=1", "--norm=L2"])
    exact = exact_distances(model, inputs, model(inputs).argmax(1))
    found = {row["source"]: float(row["distance"]) for row in rows(only("audit", "samples.csv"))}
    assert found == pytest.approx({f"{n}.png": d for n, d in enumerate(exact.tolist())}, rel=0.01, abs=1e-3)
    assert [text.split()[0] for text in captions[:8]] == [f"{n}.png" for n in exact.argsort()[:8].tolist()]
    assert Image.open(only("audit", "examples.png")).width > 8 * 112
    output = capsys.readouterr().out
    assert output.startswith("nets.py:linear(2) on flat\n")
    assert "no labels" in output
    assert "robust accuracy" not in output
    assert Path("audit", "report.html").is_file()


def test_a_table_is_attacked_in_its_own_units():
    ages = [20.5, 35.5, 38.5, 41.5, 60.5]
    Path("people.csv").write_text("age,label\n" + "".join(f"{age},{int(age > 40)}\n" for age in ages))
    found = flashover.audit(lambda x: torch.cat([40 - x, x - 40], 1), "people.csv", 3.0)
    assert found.robust_accuracy.count == 3
    assert found.distances == pytest.approx([abs(age - 40) for age in ages], rel=0.01)


def test_a_checkpoint_that_flashover_did_not_write(model):
    Path("foreign.py").write_text(
        "from lightning.pytorch import LightningModule\n"
        "from flashover.networks import LeNet\n"
        "class Mine(LightningModule):\n"
        "    def __init__(self, side: int):\n"
        "        super().__init__()\n"
        "        self.net = LeNet((1, side, side))\n"
        "    def forward(self, x):\n"
        "        return self.net(x)\n"
        "    def test_step(self, batch, batch_idx): ...\n"
    )
    weights = {f"net.{name}": value for name, value in model.state_dict().items()}
    torch.save(
        {"pytorch-lightning_version": "2.6.0", "state_dict": weights, "hyper_parameters": {"side": 28}}, "a.ckpt"
    )
    assert same_weights(open_model("foreign.py:Mine@a.ckpt").state_dict(), weights)
    attack = ["--attacks+=FGSM", "--attacks.eps=8/255", "--max_samples=20", "--name=Ours"]
    root = cli("test", "--model=foreign.Mine", "--model.side=28", "--ckpt_path=a.ckpt", "--data=MNISTSample", *attack)
    (found,) = Report([root]).evaluations
    assert found.title == "Ours on MNISTSample"
    assert sum(record.clean_correct for record in found.attacks[0].records) >= 18


def test_transfer_the_gan_and_extraction_take_the_same_forms(checkpoint):
    for folder in ("a", "b"):
        Path(folder).mkdir()
        Path(folder, "nets.py").write_text(NETS if folder == "a" else NETS.replace("linear(", "other("))
    network = open_model("a/nets.py:linear(10, features=784)")
    torch.save(network.state_dict(), "net.pt")
    source = "b/nets.py:other(10, features=784)@net.pt"
    for opened in (load_victim(source), AdvExGAN(FlatGenerator(1), source).network):
        assert same_weights(opened.state_dict(), network.state_dict())
    main(["transfer", "--eps=0.3", "--max_samples=2", "--attack=FGSM", "--targets", checkpoint, "--sources", source])
    assert "nets.py" in Path("transfer", "transfer.csv").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nets.py MNISTSample", "as in nets.py:Net"),
        ("nets.py:Net MNISTSample", "no model named Net"),
        ("nets.py:linear MNISTSample", "missing a required argument: 'classes'"),
        ("nets.py:linear(open('x')) MNISTSample", "plain numbers"),
        ("net.pt MNISTSample", "my_models.py:Net@net.pt"),
        ("runs/last.ckpt MNISTSample", "no file at runs/last.ckpt"),
        ("nets.py:linear(10,784) nowhere", "no file or folder at nowhere"),
        ("nets.py:linear(10,784) MNISTSample --size 3", "size does not apply"),
        ("nets.py:linear(10,784) MNISTSample --eps 8", "8/255"),
        ("nets.py:linear(10,784) MNISTSample --eps 0.3 --max_samples 100", "guessing"),
    ],
)
def test_a_mistake_is_named(arguments, cause, capsys):
    Path("nets.py").write_text(NETS)
    torch.save({"w": torch.zeros(1)}, "net.pt")
    with pytest.raises(SystemExit):
        main(["audit", *arguments.split()])
    assert cause in capsys.readouterr().err


def test_the_curve_may_rest_on_fewer_samples_than_the_figure(problem):
    found = flashover.audit(problem[0], problem[1:3], problem[4], curve_samples=2)
    assert (found.robust_accuracy.count, found.robust_accuracy.total, len(found.distances)) == (8, 12, 2)


def test_no_figure_is_given_for_a_budget_that_was_not_searched(problem):
    found = flashover.audit(problem[0], problem[1:3], 0.5, curve_samples=0)
    with pytest.raises(InputError, match="No attack searched"):
        found.accuracy_at(0.01)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_moves_within_a_group_and_a_log_gets_no_control_codes(terminal, problem, monkeypatch):
    for name in ("BETWEEN_REDRAWS", "BEFORE_A_LINE", "BETWEEN_LINES"):
        monkeypatch.setattr(progress, f"_SECONDS_{name}", 0)
    monkeypatch.setattr(sys, "stderr", type("Stream", (io.StringIO,), {"isatty": lambda _: terminal})())
    flashover.audit(problem[0], problem[1:3], attacks=[PGD(1e-6, steps=20)], curve_samples=0)
    shown = sys.stderr.getvalue()
    assert len(set(re.findall(r"(\d+)%.* left.* 0/12", shown.replace("\r", "\n")))) >= 3
    assert ("\r" in shown) == terminal
    assert "\x1b" not in shown
