"""Each threat and goal through the callback and from YAML."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import LightningModule
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_jaccard_index
from torchvision.transforms.functional import to_pil_image

from flashover.attacks import PGD, LabelOnly, MinimumNorm
from flashover.callbacks import AttackCallback
from flashover.cli import main
from flashover.errors import InputError
from flashover.evaluation.records import AttackRecords
from flashover.evaluation.summary import summarise
from flashover.goals import Segmentation
from tests.goals.test_goals import PROBLEMS, embedding_problem, multi_label_problem, segmentation_problem
from tests.support import Around, cli, linear_problem, only, rows, trainer


class Module(LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x)

    def test_step(self, batch):
        pass


def evaluated(attack, model, *tensors):
    callback = AttackCallback(attack)
    trainer("run", callback).test(Module(model), DataLoader(TensorDataset(*tensors), 4), verbose=False)
    return AttackRecords.read(callback.results[0].folder)


@pytest.mark.parametrize("problem", [multi_label_problem, embedding_problem])
def test_records_hold_the_closed_form(problem):
    goal, model, inputs, labels, exact = problem()
    found = evaluated(MinimumNorm(goal=goal), model, inputs, torch.arange(6) if labels is None else labels)
    assert [record.distance for record in found.records] == pytest.approx(exact.tolist(), rel=0.02, abs=2e-4)
    assert summarise(found).clean_accuracy.value == 1


def test_pixel_figures_count_every_pixel_that_the_budget_can_turn():
    _, model, inputs, labels, _ = segmentation_problem()
    labels[:, 1, 0] = 1 - labels[:, 1, 0]
    found = evaluated(PGD(0.1, goal=Segmentation(0.5)), model, inputs, labels)
    figures, worst = summarise(found).scalars(), (inputs[:, 0] + 0.1 * (1 - 2 * labels) > 0.5).long()
    assert 0 < figures["success_rate"] < 1
    for name, maps in (("clean", (inputs[:, 0] > 0.5).long()), ("robust", worst)):
        accuracy = multiclass_accuracy(maps, labels, 2, "micro", ignore_index=255)
        assert figures[f"{name}_pixel_accuracy"] == pytest.approx(float(accuracy))
        assert figures[f"{name}_miou"] == pytest.approx(
            float(multiclass_jaccard_index(maps, labels, 2, ignore_index=255))
        )
    pixels = np.asarray(Image.open(found.folder / "examples.png").convert("RGB")).astype(int)
    assert np.ptp(pixels, axis=2).max() > 100  # only the maps are in colour


def test_a_module_that_names_classes_is_attacked():
    model, inputs, labels = linear_problem(samples=4)
    found = evaluated(LabelOnly(max_queries=40), Around(model, after=lambda z: z.argmax(1)), inputs, labels)
    assert all(record.broken and record.clean_correct and record.queries <= 40 for record in found.records)


def test_a_class_is_no_target_for_a_map():
    with pytest.raises(InputError, match="Segmentation does not take"):
        AttackCallback(PGD(0.1, goal=Segmentation()), target=1)


def saved(problem):
    """The network as `nets.py:load`, and the samples as data.npz, with no labels if the goal needs none."""
    goal, model, inputs, labels, exact = problem()
    torch.save(model.model if isinstance(model, Around) else model, "network.pt")
    shift = 0.5 * isinstance(model, Around)
    loader = f"def load(): return Around(torch.load('network.pt', weights_only=False), lambda x: x - {shift})"
    Path("nets.py").write_text(f"import torch\nfrom tests.support import Around\n{loader}")
    np.savez("data.npz", x=inputs.numpy(), **{} if labels is None else {"y": labels.numpy()})
    return goal, exact


def distances(root):
    return [float(row["distance"]) for row in rows(only(root, "samples.csv"))]


@pytest.mark.slow
@pytest.mark.parametrize("problem", PROBLEMS)
def test_each_goal_from_yaml_with_no_module_or_data_of_ones_own(problem):
    goal, exact = saved(problem)
    config = {
        "model": {"class_path": "Victim", "init_args": {"network": "nets.py:load"}},
        "data": {"class_path": "Arrays", "init_args": {"root": "data.npz"}},
        "attacks": [{"class_path": "MinimumNorm", "init_args": {"goal": goal.identity()}}],
    }
    Path("run.yaml").write_text(yaml.safe_dump(config))
    assert distances(cli("test", "--config", "run.yaml")) == pytest.approx(exact.tolist(), rel=0.02, abs=2e-4)


def test_a_goal_on_the_audit_command(capsys):
    _, exact = saved(embedding_problem)
    main(["audit", "nets.py:load", "data.npz", "--norm=l2", "--goal", "embedding", "threshold=0.8"])
    assert distances("audit") == pytest.approx(exact.tolist(), rel=0.02, abs=2e-4)
    for words, message in (("Segment", "mean segmentation"), ("TopK n=2", "takes k,"), ("TopK k=two", "as in k=5")):
        with pytest.raises(SystemExit):
            main(["audit", "nets.py:load", "data.npz", "--goal", *words.split()])
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_folder_needs_no_labels_and_an_embeddings_subfolders_are_no_classes(checkpoint, digits):
    for number, name in enumerate(("ann", "bob")):
        Path("faces", name).mkdir(parents=True)
        to_pil_image(digits[0][number]).save(f"faces/{name}/1.png")
    data = "--data=UnlabelledImages", "--data.root=faces", "--data.channels=1"
    root = cli("test", "--ckpt_path", checkpoint, *data, "--attacks+=PGD", "--attacks.eps=0.5")
    main(["audit", checkpoint, "faces", "--channels=1", "--eps=0.5", "--curve_samples=0", "--goal", "Embedding"])
    for run in (root, "audit"):
        found = {row["source"]: (row["clean_correct"], row["broken"]) for row in rows(only(run, "samples.csv"))}
        assert found == dict.fromkeys(("ann/1.png", "bob/1.png"), ("True", "True"))


class Own(Module):
    def __init__(self):
        super().__init__(torch.load("network.pt", weights_only=False))


@pytest.mark.slow
def test_a_goal_from_yaml_on_ones_own_module():
    goal, exact = saved(segmentation_problem)
    config = {
        "model": {"class_path": "tests.goals.test_in_a_trainer.Own"},
        "data": {"class_path": "Arrays", "init_args": {"root": "data.npz"}},
        "attacks": [{"class_path": "MinimumNorm", "init_args": {"goal": goal.identity()}}],
    }
    with open("run.yaml", "w") as file:
        yaml.safe_dump(config, file)
    root = cli("test", "--config", "run.yaml")
    assert distances(root) == pytest.approx(exact.tolist(), rel=0.02, abs=2e-4)
    main(["report", str(root), "--out", "page.html"])
    assert type(goal).__name__ in only(".", "page.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_from_yaml(checkpoint):
    Image.new("1", (28, 28), 1).save("free.png")
    top_3 = {"class_path": "flashover.goals.TopK", "init_args": {"k": 3}}
    attacks = {
        "Patch": {"size": 8},
        "LabelOnly": {"norm": "linf", "max_queries": 60, "surrogate": checkpoint},
        "MinimumNorm": {"norm": "l0", "mask": "free.png"},
        "APGD": {"norm": "l1", "eps": 30, "steps": 10, "goal": top_3},
        "PGD": {"eps": ["60/255"] * 28, "bounds": [0, [1] * 28], "fixed_columns": [0, 1], "mask": [[1]] * 28},
    }
    with open("attacks.yaml", "w") as file:
        yaml.safe_dump({"attacks": [{"class_path": name, "init_args": a} for name, a in attacks.items()]}, file)
    root = cli("test", "--ckpt_path", checkpoint, "--config", "attacks.yaml", "--max_samples=4")
    norms = [json.loads(path.read_text())["norm"] for path in root.rglob("attack.json")]
    assert sorted(norm.split("-")[0] for norm in norms) == ["l0", "l1", "linf", "patch", "scaled"]
    for name in ("patch", "label_only", "minimum_norm", "apgd", "pgd"):
        assert any(row["success"] == "True" for row in rows(only(root, f"{name}/samples.csv")))
