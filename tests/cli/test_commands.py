import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from flashover.cli import main
from flashover.cli.recipes import shipped
from flashover.networks import load_network
from tests.support import ACCELERATORS, REPOSITORY, board, cli, only, rows, same_weights, weights

TINY = ("--trainer.max_epochs=1", "--trainer.limit_train_batches=2", "--trainer.limit_val_batches=1")


def test_help_and_version_import_no_torch():
    program = "from flashover.cli import *; main(['--help'])\n"
    program += "main(['test', '-h']); main(['--version']); print('torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=REPOSITORY)
    assert "demo" in output
    assert output.endswith("False\n")


@pytest.mark.slow
def test_a_checkpoint_is_enough_to_test_and_the_command_line_wins(capsys):
    last = only(cli("fit", "--config", "demo/victim", "--data.eval_batch_size=30", *TINY), "last.ckpt")
    cli("test", "--ckpt_path", last, root="alone")
    assert "test/accuracy" in capsys.readouterr().out
    attacks = ["--attacks+=PGD", "--attacks.eps", "8/255", "--attacks+=PGD", "--attacks.eps=0.5", "--attacks.norm=L2"]
    root = cli(
        "test",
        f"--ckpt_path={last}",
        "--data.eval_batch_size=10",
        "--trainer.limit_test_batches=1",
        *attacks,
        root="two",
    )
    assert json.loads(only(root, "pgd/attack.json").read_text())["eps"] == 8 / 255
    assert len(rows(only(root, "pgd_2/samples.csv"))) == 10


@pytest.mark.slow
def test_a_fit_resumes_from_its_checkpoint_alone():
    recipe = [
        "--config=demo/victim",
        "--data.batch_size=1000",
        "--model.scheduler=null",
        "--attacks+=FGSM",
        "--attacks.eps=0.1",
    ]
    short = only(cli("fit", *recipe, "--trainer.max_epochs=1"), "last.ckpt")
    resumed = cli("fit", f"--ckpt_path={short}", "--trainer.max_epochs=2", root="resumed")
    unbroken = cli("fit", *recipe, "--trainer.max_epochs=2", root="unbroken")
    assert same_weights(weights(only(resumed, "last.ckpt")), weights(only(unbroken, "last.ckpt")))
    assert rows(only(resumed, "samples.csv")) == rows(only(unbroken, "samples.csv"))


def test_a_config_saved_on_windows_reads_like_a_clean_one(checkpoint):
    Path("mine.yaml").write_bytes(
        "\ufeff# é\r\nmax_samples: 5\r\nattacks:\r\n  - class_path: FGSM\r\n"
        "    init_args:\r\n      eps: 8 / 255\r\n".encode()
    )
    root = cli("test", f"--ckpt_path={checkpoint}", "--config=mine.yaml")
    assert json.loads(only(root, "attack.json").read_text())["eps"] == 8 / 255


@pytest.mark.slow
def test_a_network_of_the_users_with_its_own_weights_and_normalisation(model, tmp_path, capsys):
    (tmp_path / "theirs.py").write_text(
        "from flashover.networks import LeNet\n"
        "class Net(LeNet):\n"
        "    def __init__(self, gain: float):\n"
        "        super().__init__((1, 28, 28))\n"
        "        self.undo = lambda x: x * gain + 0.5\n"
        "    def forward(self, x):\n"
        "        return super().forward(self.undo(x))\n"
    )
    torch.save({"state_dict": {f"module.{k}": v for k, v in model.state_dict().items()}}, "weights.pth")
    theirs = [
        "--model.network=theirs.Net",
        "--model.network.gain=2",
        "--model.weights=weights.pth",
        "--data=MNISTSample",
    ]
    last = only(
        cli("fit", *theirs, "--model.mean=[0.5]", "--model.std=[2]", "--model.optimizer.lr=0", *TINY), "last.ckpt"
    )
    with pytest.raises(SystemExit):
        cli("test", f"--ckpt_path={last}")
    assert "--trust theirs.Net" in capsys.readouterr().err
    tested = cli("test", f"--ckpt_path={last}", "--trust=theirs.Net", root="tested")
    assert board(only(tested, "version_0")).Scalars("test/accuracy")[0].value > 0.9
    inputs = torch.rand(3, 1, 28, 28)
    assert torch.allclose(load_network(last, trust=["theirs.Net"])(inputs), model(inputs), atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fit --config mnist/victm", "Did you mean mnist/victim?"),
        ("fitt", "Did you mean fit?"),
        ("fit --config demo/victim --trainer.epochs 1", "epochs"),
        ("fit --config demo/victim --model.network.input_shape [3,32,32]", "does not fit the data"),
        ("fit --config demo/victim --model.network.classes 5", "labels range from 0 to 9"),
        ("fit --config broken.yaml", "broken.yaml is not YAML"),
        ("fit --config demo/victim --config data.yaml", "LightningDataModule"),
        ("fit --config model.yaml", "LightningModule"),
        ("fit --config demo/victim --config trainer.yaml", "trainer"),
        ("test --config ckpt_path.yaml", "no file at 5"),
        ("fit --config mnist/extraction --data MNISTSample", "There is no victim"),
        ("fit --config mnist/advexgan --data MNISTSample", "There is no classifier"),
        ("fit --model.network FCNet", "There are no data"),
        ("test --config demo/victim", "no trained weights"),
        ("test --ckpt_path nothing.ckpt", "no file at nothing.ckpt"),
        ("test --ckpt_path broken.yaml", "not a PyTorch file"),
        ("test --ckpt_path CKPT --model.network FCNet", "do not fit"),
        ("test --ckpt_path CKPT --attacks+=PGD --attacks.eps=8", "write 8/255"),
        ("test --ckpt_path CKPT --attacks+=PDG", "PDG"),
        ("test --ckpt_path CKPT --attacks+=PGD", "eps"),
    ],
)
@pytest.mark.slow
def test_a_mistake_ends_in_a_short_message(arguments, cause, checkpoint, capsys):
    Path("broken.yaml").write_text("model: [")
    for key in ("data", "model", "trainer", "ckpt_path"):
        Path(f"{key}.yaml").write_text(f"{key}: 5")
    with pytest.raises(SystemExit) as stop:
        main(arguments.replace("CKPT", checkpoint).split())
    message = capsys.readouterr().err.split("flashover: error: ")[-1]
    assert stop.value.code == 2
    assert cause in message
    assert len(message) < 500


def small_cifar(root):
    folder = Path(root, "cifar-10-batches-bin")
    folder.mkdir(parents=True)
    for name in ("test_batch", *(f"data_batch_{n}" for n in range(1, 6))):
        records = torch.randint(256, (12, 3073), dtype=torch.uint8)
        records[:, 0] %= 10
        records.numpy().tofile(folder / f"{name}.bin")
    Path(root, "cifar-100-binary").mkdir()
    for name in ("train", "test"):
        records = torch.randint(256, (60 if name == "train" else 12, 3074), dtype=torch.uint8)
        records[:, 1] %= 100
        records.numpy().tofile(Path(root, "cifar-100-binary", f"{name}.bin"))
    return [f"--data.root={root}"]


@pytest.mark.parametrize("recipe", [name for name in shipped() if "speech" not in name])
@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.slow
def test_every_recipe_runs_at_small_size(recipe, accelerator, checkpoint):
    config = yaml.safe_load(shipped()[recipe].read_text(encoding="utf-8"))
    data = small_cifar("data") if recipe.startswith("cifar10") else ["--data=MNISTSample"]
    if "model" not in config:
        options = f"--config={recipe}", f"--ckpt_path={checkpoint}", "--max_samples=2"
        assert len(rows(next(cli("test", *options, accelerator=accelerator).rglob("samples.csv")))) >= 2
        return
    if recipe.startswith("cifar10"):
        classes = recipe.partition("/")[0].removeprefix("cifar")
        lenet = "--model.network=LeNet", f"--model.network.classes={classes}", f"--data=CIFAR{classes}"
        checkpoint = only(cli("fit", *lenet, *data, *TINY, root="lenet"), "last.ckpt")
    settings = config["model"]["init_args"]
    needs = {
        "Victim": ["--model.robust_samples=1"],
        "Extraction": [f"--model.victim={checkpoint}", "--model.budget=8", "--model.candidates=16"],
        "AdvExGAN": [
            "--model.audit_samples=1",
            *([] if "network" in settings else [f"--model.classifier={checkpoint}"]),
        ],
    }[config["model"]["class_path"]]
    sizes = ["--data.batch_size=4", "--data.eval_batch_size=2"]
    last = only(cli("fit", f"--config={recipe}", *data, *needs, *sizes, *TINY, accelerator=accelerator), "last.ckpt")
    assert torch.load(last)["global_step"] >= 2
    shape = (3, 32, 32) if recipe.startswith("cifar10") else (1, 28, 28)
    assert load_network(last)(torch.rand(2, *shape)).isfinite().all()


@pytest.mark.slow
@pytest.mark.longest
def test_the_demo_from_a_wheel_in_another_folder(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target=site", str(REPOSITORY)], check=True
    )
    program = (
        "import sys; sys.path.insert(0, 'site'); import flashover.cli as c\n"
        "assert 'site/' in c.__file__; c.main(['demo'])"
    )
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "CarliniWagnerL2" in output
    assert output.strip().endswith(str(only("flashover_demo", "report.html")))
    assert str(only("flashover_demo", "last.ckpt")) in output
    assert all(row["success"] == "True" for row in rows(only("flashover_demo", "szegedy/samples.csv")))


@pytest.mark.slow
def test_a_recipe_and_a_checkpoint_together_and_another_classifier(checkpoint, capsys):
    sample = ["--config=mnist/advexgan", "--data=MNISTSample", "--model.audit_samples=1"]
    gan = only(cli("fit", *sample, f"--model.classifier={checkpoint}", *TINY), "last.ckpt")
    other = only(cli("fit", "--model.network=FCNet", "--data=MNISTSample", *TINY, root="other"), "last.ckpt")
    accuracies = []
    for number, more in enumerate([[], [*sample, f"--model.classifier={checkpoint}"], [f"--model.classifier={other}"]]):
        root = cli("test", f"--ckpt_path={gan}", *more, root=f"test{number}")
        accuracies.append(board(only(root, "version_0")).Scalars("test/accuracy")[0].value)
    assert accuracies[0] == accuracies[1] > 0.9 > accuracies[2]


@pytest.mark.slow
def test_choosing_another_optimizer_brings_none_of_the_defaults_settings():
    root = cli("fit", "--model.network=FCNet", "--data=MNISTSample", "--model.optimizer=SGD", *TINY)
    assert torch.load(only(root, "last.ckpt"))["optimizer_states"][0]["param_groups"][0]["weight_decay"] == 0


def test_the_short_help_has_only_real_options_and_the_long_one_the_trainers(capsys):
    main(["test", "--help"])
    short = capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["test", "--trainer.help"])
    whole, listed = capsys.readouterr().out, re.findall(r"^  (--[\w.]+)", short, re.MULTILINE)
    of_a_chosen_class = {"--model.network", "--model.weights", "--data.root", "--attacks.eps"}
    assert {option for option in listed if option not in whole} <= {*of_a_chosen_class, "--trainer.help"}
    assert short.count("\n") < 40
    assert "--trainer.max_epochs" in whole
