import pytest
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data
from torch.utils.data import DataLoader, TensorDataset

from flashover.attacks import FGSM
from flashover.callbacks import AttackCallback
from tests.support import board, exact_distances, linear_problem, only, rows, trainer

METRIC = "test/fgsm/robust_accuracy"


class Theirs(LightningModule):
    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()
        self.net = linear_problem(classes=2, samples=8)[0]

    def forward(self, x):
        return self.net(x)

    def test_step(self, *_): ...


def attacked(logger, *further):
    """Six of the eight samples hold."""
    model, inputs, labels = linear_problem(classes=2, samples=8)
    eps = float(exact_distances(model, inputs, labels, "linf").sort().values[1:3].mean())
    tester = trainer(".", AttackCallback(FGSM(eps)), *further, logger=logger)
    tester.test(Theirs(), DataLoader(TensorDataset(inputs, labels), 8), verbose=False)
    assert len(rows(only(".", "fgsm/samples.csv"))) == 8
    return tester


def test_tensorboard_gets_the_summary_table_and_the_hyperparameters():
    events = board(attacked(True, AttackCallback(FGSM(102 / 255 + 1 / 255), "fgsm_2")).log_dir)
    (table,) = events.Tensors("test/summary/text_summary")[0].tensor_proto.string_val
    assert "| 75.0% (" in table.decode()
    assert "| FGSM | L∞ 103/255 |" in table.decode()
    settings = parse_session_start_info_plugin_data(
        events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    )
    assert settings.hparams["fgsm_2/eps"].number_value == pytest.approx(103 / 255)
    assert settings.hparams["width"].number_value == 3


def test_a_trainer_attacks_again_after_closing_its_tensorboard():
    tester = attacked(True)
    tester.test(Theirs(), tester.test_dataloaders, verbose=False)
    assert [event.value for event in board(tester.log_dir).Scalars(METRIC)] == [0.75, 0.75]


def test_csv():
    attacked(CSVLogger("."))
    assert float(rows(only(".", "metrics.csv"))[0][METRIC]) == 0.75


@pytest.mark.slow
def test_mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    attacked(logger := MLFlowLogger(tracking_uri=None, save_dir="mlruns"))
    assert logger.experiment.get_run(logger.run_id).data.metrics[METRIC] == 0.75


@pytest.mark.slow
def test_weights_and_biases_offline(monkeypatch, tmp_path):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        attacked(logger := WandbLogger(offline=True))
        assert logger.experiment.summary[METRIC] == 0.75
    finally:
        wandb.teardown()
    assert METRIC.encode() in only(".", "*.wandb").read_bytes()
