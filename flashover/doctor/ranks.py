"""Whether several processes, started as the user would start them, gather the records that one makes."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from flashover.attacks import FGSM
from flashover.doctor.findings import Finding
from flashover.doctor.workload import Workload
from flashover.evaluation.records import AttackRecords
from flashover.networks.descriptions import describe

_SECONDS = 300
# The ranks are all on this machine, whatever job the doctor itself was started in.
_LAUNCHERS_VARIABLES = ("SLURM_", "TORCHELASTIC_", "MASTER_", "RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE")


def gather(workload: Workload, devices: list[torch.device]) -> Iterator[Finding]:
    gpus = [device.index for device in devices if device.type == "cuda"]
    accelerator, chosen, world = ("cuda", gpus, len(gpus)) if len(gpus) > 1 else ("cpu", 2, 2)
    # One more than a multiple, so that DDP pads the last round.
    samples, attack = (len(workload.inputs) - 1) // world * world + 1, FGSM(0.05)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(workload.network.state_dict(), weights := Path(folder, "weights.pt"))
        network = {"network": describe(workload.network), "weights": str(weights)}
        trainer = {"accelerator": accelerator, "devices": chosen, "strategy": "ddp", "default_root_dir": folder}
        config = {"model": {"init_args": network}, "data": "MNISTSample", "trainer": trainer, "max_samples": samples}
        _run("test", f"--config={json.dumps(config)}", "--attacks+=FGSM", f"--attacks.eps={attack.eps}")
        (found,) = Path(folder).rglob("samples.csv")
        records = AttackRecords.read(found.parent).records
    alone = attack(workload.network, workload.inputs[:samples], workload.labels[:samples])
    whole = [(r.index, r.label) for r in records] == list(enumerate(workload.labels[:samples].tolist()))
    differing = sum(r.success != success for r, success in zip(records, alone.success.tolist(), strict=False))
    group = f"{world} GPUs under NCCL" if accelerator == "cuda" else "2 CPU processes under gloo"
    state = "each once and in order" if whole else "with some lost, repeated or out of order"
    detail = f"{group}: {len(records)} of {samples} records, {state}; {differing} differ from one process's"
    yield Finding.of("gather", whole and differing <= 1, detail)


def _run(*arguments: str) -> None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHERS_VARIABLES)}
    # A file and not a pipe, which a rank that outlived the first would keep open.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        command = [sys.executable, "-m", "flashover", *arguments, "--trainer.enable_progress_bar=false"]
        process = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
        try:
            status = process.wait(_SECONDS)
        except psutil.TimeoutExpired:
            raise TimeoutError(f"The ranks had not finished after {_SECONDS} s.") from None
        finally:
            with suppress(psutil.NoSuchProcess):
                for rank in (*process.children(recursive=True), process):
                    rank.kill()
        output.seek(0)
        if status:
            raise RuntimeError(f"The ranks ended with status {status}: {output.read()[-300:]}")
