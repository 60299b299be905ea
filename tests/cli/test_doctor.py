"""The doctor passes a sound machine, and fails one with a fault planted in what it checks."""

import pytest
import torch

from flashover.attacks import MinimumNorm
from flashover.cli import doctor, main
from flashover.doctor import answers, graphs, ranks, speed, workload
from flashover.doctor.workload import Workload
from flashover.engine import graphs as engine_graphs
from flashover.evaluation.records import AttackRecords
from flashover.models.agreement import Agreement
from flashover.networks import ResNet18
from tests.support import REPOSITORY, finish, start

slow = pytest.mark.slow


@pytest.fixture
def on(model, digits):
    return lambda device, count=8: Workload(model, digits[0][:count], digits[1][:count], torch.device(device))


def statuses(findings):
    return {finding.name: finding.status for finding in findings}


@pytest.fixture
def plant(monkeypatch):
    """Changes the fast copies' input, and lets them past their own check."""

    def planted(change):
        def built(self, build, precise):
            network = build()
            return lambda inputs: network(change(inputs))

        monkeypatch.setattr(Agreement, "built", built)

    return planted


def reversed_gradient(inputs):
    return 2 * inputs.detach() - inputs


@pytest.fixture
def short_visit(model, monkeypatch):
    monkeypatch.setattr(workload, "trained_network", lambda: model)
    monkeypatch.setattr(doctor, "_CHECKS", (answers.precision, graphs.graphs))
    monkeypatch.setattr(ranks, "gather", lambda *_: [])


def test_it_exits_with_1_on_a_mismatch_and_only_then(short_visit, plant, capsys):
    main(["doctor", "--device=cpu"])
    output = capsys.readouterr().out
    assert str(torch.__version__) in output
    assert "agrees with the plain one" in output
    plant(reversed_gradient)
    with pytest.raises(SystemExit) as stop:
        main(["doctor", "--device=cpu"])
    assert stop.value.code == 1
    assert "MISMATCH float32" in capsys.readouterr().out


def test_a_check_that_raises_is_a_fault_and_the_others_still_run(short_visit, monkeypatch, capsys):
    monkeypatch.setattr(Workload, "true_logits", lambda *_: 1 / 0)
    with pytest.raises(SystemExit) as stop:
        main(["doctor", "--device=cpu"])
    output = capsys.readouterr().out
    assert stop.value.code == 1
    assert "ZeroDivisionError" in output
    assert "CUDA graphs" in output
    assert str(REPOSITORY) not in output


def test_a_device_that_is_not_there_is_the_users_mistake(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["doctor", "--device=cuda:99"])
    assert stop.value.code == 2
    assert "cuda:99 cannot be used" in capsys.readouterr().err


@slow
def test_a_weaker_search_shows_in_the_verdicts_and_the_distances(on, plant, monkeypatch):
    monkeypatch.setattr(answers, "MINIMISING_ATTACKS", {"MinimumNorm": MinimumNorm()})
    plant(lambda inputs: inputs.detach() + (inputs - inputs.detach()).flip(3))
    assert statuses(answers.verdicts(on("cpu", 48)))["verdicts: PGD"] == "MISMATCH"
    assert statuses(answers.distances(on("cpu", 32))) == {"distances: MinimumNorm": "MISMATCH"}


@pytest.mark.slow
def test_half_precision_and_graphs_on_a_gpu(on, gpu):
    work = on("cuda:0", 4)
    assert statuses(answers.precision(work)) == {"float32": "ok", "half precision": "ok"}
    assert statuses(graphs.graphs(work)) == {"CUDA graphs": "ok"}


@slow
def test_the_command_names_a_gpu_and_times_it(short_visit, gpu, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_CHECKS", (speed.speed,))
    monkeypatch.setattr(speed, "ResNet18", lambda: ResNet18(width=4))
    monkeypatch.setitem(speed.SAMPLES_AND_STEPS, "cuda", (2, 2))
    main(["doctor", "--device", "cuda", "cuda:0"])
    output = capsys.readouterr().out
    assert output.count(f"cuda:0: {torch.cuda.get_device_name()}") == 1
    assert "ms a PGD step on 2 images" in output


@slow
@pytest.mark.longest
def test_verdicts_and_distances_on_a_gpu(on, gpu):
    assert set(statuses([*answers.verdicts(on("cuda:0")), *answers.distances(on("cuda:0"))]).values()) == {"ok"}
    assert gpu.replays > 0


@slow
def test_a_graph_that_is_not_captured_is_unused_and_one_that_stands_still_is_a_mismatch(on, gpu, monkeypatch):
    def standing_still(step, fixed, in_place=engine_graphs._step_in_place):
        before = fixed.x.clone()
        in_place(step, fixed)
        fixed.x.copy_(before)

    monkeypatch.setattr(engine_graphs, "_step_in_place", standing_still)
    assert statuses(graphs.graphs(on("cuda:0", 4))) == {"CUDA graphs": "unused"}
    monkeypatch.setattr(engine_graphs, "_check_replay", lambda *_: None)
    assert statuses(graphs.graphs(on("cuda:0", 4))) == {"CUDA graphs": "MISMATCH"}


@slow
def test_memory_that_each_capture_strands_is_seen(on, gpu, monkeypatch):
    monkeypatch.setattr(graphs, "CAPTURES", 6)
    assert statuses(graphs.memory(on("cuda:0", 4))) == {"memory": "ok"}
    kept, replay = set(), torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: kept.add(graph) or replay(graph))
    monkeypatch.setattr(graphs, "CAPTURES", 40 if gpu.real else 6)
    assert statuses(graphs.memory(on("cuda:0", 4))) == {"memory": "MISMATCH"}


@slow
@pytest.mark.longest
def test_a_record_that_the_gather_repeats_is_a_mismatch(on, monkeypatch):
    def with_padding(folder, read=AttackRecords.read):
        found = read(folder)
        found.records.append(found.records[0])
        return found

    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    monkeypatch.setattr(AttackRecords, "read", with_padding)
    (finding,) = ranks.gather(on("cpu"), [])
    assert finding.status == "MISMATCH"
    assert "8 of 7 records" in finding.detail


@slow
@pytest.mark.longest
def test_the_whole_command_on_this_machine():
    output = finish(start("doctor"))
    for line in ("ok       verdicts: PGD", "ok       distances: MinimumNorm", "speed: ResNet-18", "ok       gather"):
        assert line in output
