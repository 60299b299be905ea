"""Runs that are killed, or that fill the disk."""

import errno
import multiprocessing
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from flashover.cli import main
from flashover.cli.batch_size import largest_that_fits
from flashover.datamodules import MNISTSample
from flashover.digests import digest
from flashover.errors import InputError
from flashover.lightning_modules import Victim
from flashover.lightning_modules.extraction.black_box import RECHECKED
from flashover.networks import load_network
from tests.support import QUIET, cli, only, rows, same_weights, start, trainer, weights


def logging_victim(images):
    with open("asked.txt", "a") as file:
        file.write("".join(f"{digest(image)}\n" for image in images))
    return load_network("victim.ckpt")(images).softmax(1)


def _run(arguments):
    torch.set_num_threads(1)
    main([*arguments, *QUIET])


def launch(folder, *arguments):
    """A process that has imported everything and begun its run, so that a kill lands in the work itself."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["flashover.cli.trainer", "torch._dynamo", "torch.utils.tensorboard"])
    earlier = set(Path(folder).glob("*/*/config.yaml"))
    process = context.Process(target=_run, args=([*arguments, f"--trainer.default_root_dir={folder}"],))
    process.start()
    while process.is_alive() and set(Path(folder).glob("*/*/config.yaml")) == earlier:
        time.sleep(0.01)
    return process


def resumed_from(folder):
    saved = sorted(Path(folder).rglob("last.ckpt"), key=os.path.getmtime)
    return [f"--ckpt_path={saved[-1]}"] if saved else []


def killed_runs(arguments, kills):
    """Runs the command unbroken. Then yields each broken run's folder and kills, until that many have landed."""
    whole, began = launch("unbroken", *arguments), time.monotonic()
    whole.join()
    assert whole.exitcode == 0
    longest_wait, draws = 2 * (time.monotonic() - began) / kills, random.Random(0)
    while kills:
        folder, landed = tempfile.mkdtemp(dir="."), 0
        Path("asked.txt").write_text("")
        while True:
            process = launch(folder, *arguments, *(resumed_from(folder) if arguments[0] == "fit" else []))
            process.join(draws.uniform(0, longest_wait) if landed < kills else None)
            if process.exitcode is not None:
                break
            process.kill()
            process.join()
            landed += 1
        assert process.exitcode == 0
        yield folder, landed
        kills -= landed


def last_weights(folder):
    return weights(resumed_from(folder)[0].partition("=")[2])


@pytest.mark.slow
@pytest.mark.longest
def test_killed_training_ends_with_the_same_weights():
    command = ["fit", "--config=demo/victim", "--trainer.max_epochs=20", "--trainer.limit_train_batches=30"]
    for folder, _ in killed_runs(command, 7):
        assert same_weights(last_weights(folder), last_weights("unbroken"))


@pytest.mark.slow
@pytest.mark.longest
def test_killed_extraction_pays_for_nothing_twice(checkpoint):
    Path("victim.ckpt").write_bytes(Path(checkpoint).read_bytes())
    recipe = ["--config=mnist/extraction", "--data=MNISTSample", "--trainer.max_epochs=40", "--model.budget=300"]
    victim = ["--model.candidates=600", "--model.query_batch_size=1", f"--model.victim={__name__}.logging_victim"]
    for folder, kills in killed_runs(["fit", *recipe, *victim], 6):
        asked = Path("asked.txt").read_text().split()
        assert len(set(asked)) == 300
        assert len(asked) <= 300 + kills * (1 + 2 * RECHECKED)  # the answer on its way, and the checks of a restart
        assert same_weights(last_weights(folder), last_weights("unbroken"))


def many_digits(count):
    data = MNISTSample(val_share=0).train_set
    np.savez("digits.npz", x=data.images[:count].numpy(), y=data.labels[:count].numpy())
    return ["--data=Arrays", "--data.root=digits.npz", "--attacks+=PGD", "--attacks.eps=0.08", "--attacks.steps=20"]


def same_outcomes(*folders):
    """The same samples, each once. In other batches, rounding may take a few searches down another path."""
    # A kill can land after the records are written, and the run is then repeated.
    first, second = (rows(max(Path(folder).rglob("samples.csv"), key=os.path.getmtime)) for folder in folders)
    samples = [[(row["index"], row["input_digest"]) for row in found] for found in (first, second)]
    return (
        samples[0] == samples[1] and sum(a["success"] != b["success"] for a, b in zip(first, second, strict=True)) <= 10
    )


@pytest.mark.slow
def test_a_killed_attack_loses_and_doubles_no_record(checkpoint):
    for folder, _ in killed_runs(["test", f"--ckpt_path={checkpoint}", *many_digits(3000)], 6):
        assert same_outcomes(folder, "unbroken")


def wait_for(folder, pattern, process):
    while not any(Path(folder).rglob(pattern)):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.longest
def test_an_attack_with_one_rank_of_two_killed_resumes_on_one_device(checkpoint):
    arguments = ["test", f"--ckpt_path={checkpoint}", *many_digits(3000)]
    process = start(
        *arguments, *QUIET, "--trainer.strategy=ddp", "--trainer.devices=2", "--trainer.default_root_dir=killed"
    )
    wait_for("killed", "*.v[0-9].pt", process)
    for second_rank in psutil.Process(process.pid).children():
        second_rank.kill()
    process.communicate(timeout=120)
    assert process.returncode != 0
    assert same_outcomes(cli(*arguments, root="killed"), cli(*arguments, root="unbroken"))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fit", "test"])
def test_sigterm_saves_and_exits_143(command, checkpoint):
    arguments = {"fit": ["--config=demo/victim"], "test": [f"--ckpt_path={checkpoint}", *many_digits(3000)]}[command]
    process = start(command, *arguments, *QUIET, "--trainer.default_root_dir=run")
    saved = {"fit": "last.ckpt", "test": "*.v[0-9].pt"}[command]
    wait_for("run", saved, process)
    process.send_signal(signal.SIGTERM)
    output, _ = process.communicate(timeout=60)
    assert process.returncode == 143, output
    assert any(Path("run").rglob(saved))


class Uneven(torch.nn.Module):
    """Under attack, keeps one rank busy for good, and lets the other finish."""

    def __init__(self, busy_rank: int):
        super().__init__()
        self.busy_rank, self.layer = busy_rank, torch.nn.Linear(784, 10)

    def forward(self, x):
        if x.requires_grad:
            time.sleep(0.3 * (torch.distributed.get_rank() == self.busy_rank))
        return self.layer(x.flatten(1)) + 100 * torch.eye(10)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("busy_rank", "to_all"), [(0, True), (1, False)])
def test_sigterm_ends_two_ranks_of_which_one_has_finished(busy_rank, to_all):
    np.savez(
        "zeros.npz",
        x_train=np.zeros((2, 28, 28), "uint8"),
        y_train=[0, 1],
        x_test=np.zeros((4, 28, 28), "uint8"),
        y_test=[0] * 4,
    )
    model = f"--model.network={__name__}.Uneven", f"--model.network.busy_rank={busy_rank}"
    attack = "--data=Arrays", "--data.root=zeros.npz", "--attacks+=PGD", "--attacks.eps=0.01", "--attacks.steps=1000"
    process = start("test", *model, *attack, *QUIET, "--trainer.strategy=ddp", "--trainer.devices=2")
    wait_for(".", "*.v[0-9].pt", process)
    time.sleep(1)  # for the rank that has finished to reach its wait
    others = psutil.Process(process.pid).children()
    for rank in [process, *others[: len(others) * to_all]]:
        rank.send_signal(signal.SIGTERM)
    output, _ = process.communicate(timeout=60)  # which also waits for the other rank to close the pipe
    assert process.returncode == 143, output
    assert "Traceback" not in output
    assert any(Path().rglob("*.v[0-9].pt"))


@pytest.mark.slow
def test_sigterm_ends_a_fit_on_two_ranks():
    two = "--trainer.strategy=ddp", "--trainer.devices=2", "--trainer.max_epochs=1000"
    process = start("fit", "--config=demo/victim", *QUIET, *two)
    wait_for(".", "last.ckpt", process)
    (second,) = psutil.Process(process.pid).children()
    started_early = "FLASHOVER_STANDBY" in second.environ()
    for rank in (process, second):
        rank.send_signal(signal.SIGTERM)
    output, _ = process.communicate(timeout=60)
    assert process.returncode == 143, output
    assert torch.load(only(".", "last.ckpt"))["global_step"] > 0
    assert started_early or os.cpu_count() == 1


@pytest.mark.slow
def test_a_mistake_on_two_devices_is_told_once_and_leaves_no_rank_waiting():
    process = start("test", "--ckpt_path=missing.ckpt", "--trainer.devices", "2")
    output, _ = process.communicate(timeout=60)  # which also waits for the other rank to close the pipe
    assert process.returncode == 2, output
    assert output.count("missing.ckpt") == 1


@pytest.fixture
def slurm(monkeypatch, checkpoint):
    """A job in whose root an earlier one has left a checkpoint with other weights."""
    for name, value in {"NTASKS": 1, "JOB_NAME": "job", "PROCID": 0, "LOCALID": 0, "NODEID": 0, "JOB_ID": 1}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    stale = torch.load(checkpoint)
    stale["state_dict"] = {name: 0 * value for name, value in stale["state_dict"].items()}
    Path("run").mkdir()
    torch.save(stale, "run/hpc_ckpt_1.ckpt")
    handler = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGTERM, handler[0]), signal.signal(signal.SIGUSR1, handler[1])


LENET = "--model.network=LeNet", "--model.network.input_shape=[1,28,28]", "--data=MNISTSample"


@pytest.mark.slow
def test_under_slurm_a_test_uses_the_weights_that_it_was_given(slurm, model, capsys):
    torch.save(model.state_dict(), "weights.pt")
    for source, right in ((["--model.weights=weights.pt", *LENET], True), (["--ckpt_path=run/hpc_ckpt_1.ckpt"], False)):
        cli("test", *source)
        assert ("test/accuracy: 0.9" in capsys.readouterr().out) == right
    with pytest.raises(InputError, match="an earlier SLURM job left"):
        trainer("run").test(Victim(model), MNISTSample(), verbose=False)


@pytest.mark.parametrize(("restarts", "epoch"), [(0, 0), (1, 4)])
@pytest.mark.slow
def test_under_slurm_only_a_requeued_fit_resumes(restarts, epoch, slurm, monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
    cli(
        "fit", *LENET, "--model.optimizer=AdamW", f"--trainer.max_epochs={epoch + 1}", "--trainer.limit_train_batches=1"
    )
    assert (torch.load(only("run", "last.ckpt"))["global_step"] > 5) == bool(restarts)


@pytest.mark.parametrize(
    "arguments",
    [
        "fit --config=demo/victim --trainer.default_root_dir=memory://runs",
        "fit --config=mnist/extraction --data=MNISTSample --model.cache=memory://cache",
        "curve --trainer.default_root_dir=memory://runs",
        "demo --out=memory://runs",
        "transfer --sources CKPT --targets CKPT --eps=0.1 --out=memory://runs",
    ],
)
def test_a_url_never_becomes_a_local_folder(arguments, checkpoint, capsys):
    with pytest.raises(SystemExit):
        main(arguments.replace("CKPT", checkpoint).split())
    assert "is a URL" in capsys.readouterr().err
    assert list(Path().iterdir()) == []


def test_a_run_without_a_logger_overwrites_no_config(checkpoint):
    Path("config.yaml").write_text("# mine\nmax_samples: 2")
    cli("test", f"--ckpt_path={checkpoint}", "--config=config.yaml", "--trainer.logger=false", root=".")
    assert Path("config.yaml").read_text().startswith("# mine")
    assert "max_samples: 2" in Path("config-2.yaml").read_text()


def test_a_full_disk_is_named_and_the_last_checkpoint_stays_whole(monkeypatch, capsys):
    write_bytes, writes = Path.write_bytes, []

    def fills_up(path, content):
        writes.append(path)
        if len(writes) < 2:
            return write_bytes(path, content)
        write_bytes(path, content[:1000])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fills_up)
    with pytest.raises(SystemExit):
        cli("fit", "--config=demo/victim", "--trainer.limit_train_batches=1")
    assert "last.ckpt: No space left on device" in capsys.readouterr().err
    assert torch.load(only("run", "*.ckpt*"))["epoch"] == 0


@pytest.mark.parametrize("most", [0, 1, 37, 64, 100])
def test_the_search_for_the_largest_batch(most):
    assert largest_that_fits(lambda size: size <= most, 100) == most


def test_the_batch_size_command(checkpoint, capsys):
    main(["batch-size", f"--ckpt_path={checkpoint}"])
    assert int(capsys.readouterr().out.split()[-1]) > 1000
