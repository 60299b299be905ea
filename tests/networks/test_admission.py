"""A checkpoint may come from anyone, so opening one must import, run, fetch and allocate nothing of its choosing."""

import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import flashover
from flashover.attacks import PGD
from flashover.callbacks import AttackCallback, LastCheckpoint
from flashover.cli import trainer as commands
from flashover.cli.stored import stored_options
from flashover.datamodules import MNISTSample
from flashover.errors import InputError
from flashover.goals import Classification
from flashover.lightning_modules import Victim
from flashover.lightning_modules.base import FlashoverModule
from flashover.networks import HubModel, LeNet, load_network
from flashover.networks.admission import Admission, admits, subclasses
from flashover.networks.descriptions import class_path, constructor_parameters, describe
from flashover.settings import Settings
from flashover.threats import L2
from tests.support import REPOSITORY, cli, trainer

KINDS = (nn.Module, FlashoverModule, LightningDataModule, Settings, AttackCallback, Optimizer, LRScheduler)
RELEASED = json.loads((REPOSITORY / "tests" / "format_1" / "descriptions.json").read_text())


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    for way_out in ("getaddrinfo", "socket.connect", "socket.send", "socket.sendall"):
        monkeypatch.setattr(f"socket.{way_out}", lambda *_, **__: pytest.fail("a request was made"))


def call(path, /, **arguments):
    return {"class_path": path, "init_args": arguments}


@pytest.fixture
def forged(checkpoint, tmp_path, monkeypatch):
    """Saves the checkpoint with a change to its description, beside a module that must never be imported."""
    (tmp_path / "planted.py").write_text("open('imported', 'w').close()\nclass Thing: ...")
    monkeypatch.syspath_prepend(tmp_path)

    def forge(change, name="forged.ckpt"):
        stored = torch.load(checkpoint)
        change(stored["flashover"])
        torch.save(stored, name)
        return name

    yield forge
    assert not (tmp_path / "imported").exists()


def as_network(description):
    def change(stored):
        stored["networks"]["network"] = stored["model"]["init_args"]["network"] = description

    return change


@pytest.mark.parametrize(
    "description",
    [
        call("planted.Thing"),
        call("subprocess.Popen"),
        call("torch.hub.load"),
        call("flashover.networks.checkpoints.Path"),
        call("flashover.cli.main"),
        call("flashover.cli.trainer.FlashoverCLI", args=["test", "--model=planted.Thing"]),
        call("flashover.networks.load_network", path="other.ckpt", trust=["planted.Thing"]),
        call("flashover.lightning_modules.SpeechVictim"),
        call("flashover.networks.recognisers.HubRecogniser"),
        call("flashover.attacks.PGD", eps=0.1),
        call("torch.nn.Sequential", layers={"class_path": "planted", "init_args": call("torch.nn.ReLU")}),
        call("flashover.networks.Normalised", network=call("flashover.datamodules.MNIST"), mean=[0], std=[1]),
        *(
            call("flashover.networks.HubModel", name=name)
            for name in ("someone/model", "gpt", ".", "timm/hf-hub:someone/model", "torchvision/fcn_resnet50")
        ),
    ],
    ids=lambda description: description["init_args"].get("name", description["class_path"]),
)
def test_only_a_network_is_built_as_a_network(description, forged):
    path = forged(as_network(description))
    for load in (load_network, Victim.load_from_checkpoint):
        with pytest.raises(InputError, match=r"unless you name it|not a class of the kind|damaged|no classifier"):
            load(path)


def with_attack(description):
    return lambda stored: stored["run"].update(attacks=[description])


def with_arguments(path=None, **arguments):
    def change(stored):
        stored["model"] = call(path, **arguments) if path else stored["model"]
        stored["model"]["init_args"].update(arguments)

    return change


@pytest.mark.parametrize(
    "change",
    [
        lambda stored: stored["model"].update(class_path="planted.Thing"),
        lambda stored: stored.update(model=call("flashover.cli.trainer.FlashoverCLI", args=["--model=planted.Thing"])),
        lambda stored: stored["data"].update(class_path="planted.Thing"),
        lambda stored: stored.update(data=call("flashover.datamodules.ImageFolder", root="//host.invalid/share")),
        lambda stored: stored.update(model=5),
        with_arguments(optimizer="planted.Thing"),
        with_arguments(optimizer=call("torch.optim.lr_scheduler.LambdaLR", lr_lambda="planted.Thing")),
        with_arguments(scheduler=call("torch.optim.lr_scheduler.LambdaLR", lr_lambda="planted.Thing")),
        with_arguments(attack={"class_path": "planted.Thing"}),
        with_arguments(attack="{class_path: planted.Thing}"),
        with_arguments(**{"attack.class_path": "planted.Thing"}),
        with_arguments("flashover.lightning_modules.Extraction", text_encoder="someone"),
        with_attack("planted.Thing"),
        with_attack(call("flashover.attacks.FunctionAttack", function="planted.Thing")),
        with_attack(call("flashover.attacks.GeneratorAttack", checkpoint="other.ckpt", trust=["planted.Thing"])),
        with_attack(call("flashover.callbacks.AttackCallback", attack=describe(PGD(0.1)), name="../../elsewhere")),
    ],
)
def test_the_parser_is_given_nothing_to_import_or_fetch(change, forged):
    with pytest.raises(InputError, match=r"unless you name it|not a class of the kind|damaged|unknown argument"):
        stored_options(forged(change), "fit", [], [])


def test_the_name_of_a_file_earns_no_trust(forged, capsys):
    path = forged(as_network(call("planted.Thing")), "planted.Thing")
    with pytest.raises(SystemExit):
        cli("test", f"--ckpt_path={path}")
    assert "--trust planted.Thing" in capsys.readouterr().err


def test_a_checkpoint_cannot_choose_where_files_are_written(tmp_path):
    def kept(path, kind, **arguments):
        return Admission().vetted(call(path, **arguments), kind)["init_args"]

    data = "flashover.datamodules.MNIST", LightningDataModule
    student = "flashover.lightning_modules.Extraction", FlashoverModule
    assert kept(*data, root=str(tmp_path)) == kept(*student, cache=str(tmp_path)) == {}
    (tmp_path / "MNIST" / "raw").mkdir(parents=True)
    (tmp_path / "MNIST" / "answers-0.pt").touch()
    assert kept(*data, root=str(tmp_path)) == {"root": str(tmp_path)}
    assert kept(*student, cache=str(tmp_path)) == {"cache": str(tmp_path)}


@pytest.fixture(scope="module")
def admitted():
    """Every class that a checkpoint may name unaided, with the kind as which it may."""
    for module in pkgutil.walk_packages(flashover.__path__, "flashover."):
        importlib.import_module(module.name) if "__" not in module.name else None
    importlib.import_module("timm")
    return [(found, kind) for kind in KINDS for found in subclasses(kind) if admits(found, [kind])]


def built_by_flashover(found):
    return getattr(found.__init__, "__module__", "").startswith("flashover.")


def test_no_admitted_class_of_flashovers_takes_text_that_could_name_anything_remote_or_importable(admitted):
    taken = set()
    for found, kind in admitted:
        for name in constructor_parameters(found) if built_by_flashover(found) else ():
            for text in ("planted.Thing", "someone/model", "gpt", "https://host.invalid/file", "--model=planted.Thing"):
                described = call(f"{found.__module__}.{found.__qualname__}", **{name: text})
                try:
                    vetted = Admission().vetted(described, kind)
                except InputError:
                    continue
                taken |= {(name, text)} if name in vetted["init_args"] else set()
    labels, local_files, words = {"classes", "victim_name"}, {"root", "pool", "checkpoint"}, {"name"}
    labels |= {"model_name", "data_name", "input_key", "label_key", "fixed_keys", "mask_key"}
    labels |= {"label", "columns"}  # a table's
    assert {name for name, _ in taken} - words == labels | local_files
    assert {name for name, text in taken if "://" in text} == labels
    assert {name for name, text in taken if "/" in text or "--" in text}.isdisjoint(words)


def test_no_admitted_class_of_a_library_imports_or_fetches_anything_while_it_is_built(admitted):
    libraries = [found for found, _ in admitted if not built_by_flashover(found)]
    assert len(libraries) > 500
    reaches_out = {"import_module", "eval", "exec", "open", "create_model", "from_pretrained", "get_state_dict"}
    reaches_out |= {"load_state_dict_from_url", "load_pretrained", "load_checkpoint", "hf_hub_download", "load"}
    for found in libraries:
        code = getattr(inspect.unwrap(found.__init__), "__code__", None)
        assert code is None or reaches_out.isdisjoint(code.co_names), found
        locators = [
            name for name in constructor_parameters(found) if re.search(r"^(pretrained|weights)$|url|file", name)
        ]
        assert not locators, found


@pytest.mark.parametrize(
    "description",
    [
        call("flashover.networks.ResNet18", width=10**5),
        call("flashover.networks.ConditionalGenerator", classes=10**7),
        call("torch.nn.Linear", in_features=10**6, out_features=10**6, device="cpu"),
        call("flashover.networks.HubModel", name="timm/test_resnet", classes=10**9),
        call("timm.models.swin_transformer.WindowAttention", dim=1, num_heads=1, window_size=200),
    ],
    ids=lambda description: description["class_path"],
)
def test_a_description_far_larger_than_its_weights_is_refused(description, forged):
    with pytest.raises(InputError, match="far larger than the weights"):
        load_network(forged(as_network(description)))


def test_a_description_that_repeats_or_holds_itself_is_refused(forged):
    values = [0] * 1000
    for _ in range(9):
        values = [values] * 10
    (endless := []).append(endless)
    for mean, cause in ((values, "values"), (endless, "damaged")):
        with pytest.raises(InputError, match=cause):
            load_network(forged(as_network(call("flashover.networks.normalised.Normalise", mean=mean, std=[1]))))


def test_an_attack_keeps_its_goal_and_its_norm_through_a_checkpoint():
    attack, last = PGD(0.5, L2(), steps=1, goal=Classification()), LastCheckpoint()
    victim = Victim(LeNet((1, 28, 28)), attack=attack)
    trainer(".", last, max_steps=1, limit_val_batches=0).fit(victim, MNISTSample(batch_size=2))
    assert Victim.load_from_checkpoint(last.path).attack == attack
    resumed = commands.run("fit", [f"--ckpt_path={last.path}", "--trainer.accelerator=cpu"], commands.SetUpOnly)
    assert resumed.model.attack == attack


def test_a_class_that_has_moved_is_found_by_its_kind_and_name():
    vetted = Admission().vetted(call("flashover.attacks.engine.gone.PGD", eps=0.1), Settings)
    assert vetted["class_path"] == class_path(PGD(0.1))


@pytest.mark.parametrize("run", RELEASED)
@pytest.mark.slow
def test_what_release_0_2_described_is_still_built(run):
    stored = RELEASED[run]
    torch.save({"pytorch-lightning_version": "2.6.0", "flashover": stored}, "old.ckpt")
    built = commands.run("fit", ["--ckpt_path=old.ckpt", "--trainer.accelerator=cpu"], commands.SetUpOnly)
    for part, thing in (("model", built.model), ("data", built.datamodule)):
        assert stored[part]["class_path"].endswith(f".{type(thing).__name__}")
    assert stored["networks"]["network"]["class_path"].endswith(f".{type(built.model.network).__name__}")
    assert len(built.config_init.fit.attacks) == len(stored["run"]["attacks"])


def test_a_hub_model_of_release_0_2_still_takes_images_at_the_size_that_it_was_trained_on():
    network, images = HubModel("timm/test_resnet", pretrained=False).eval(), torch.rand(2, 3, 32, 32)
    torch.save({"flashover": RELEASED["hub_model"], "state_dict": network.state_dict(prefix="network.")}, "old.ckpt")
    assert torch.equal(load_network("old.ckpt")(images), network.network(network.normalise(images)))


def test_a_test_reads_the_weights_once(checkpoint, monkeypatch):
    reads, load = [], torch.load
    monkeypatch.setattr(torch, "load", lambda *a, **k: reads.append(k.get("map_location")) or load(*a, **k))
    Path("copy.ckpt").write_bytes(Path(checkpoint).read_bytes())
    cli("test", "--ckpt_path=copy.ckpt")
    assert len(reads) == 2
    assert reads[0] == "meta"
