import subprocess
import sys

import pytest
import soundfile
import torch

from flashover.attacks.speech import decoding
from flashover.cli import main
from tests.support import board, cli, only, rows
from tests.tiny_speech import SYMBOLS, clip, recogniser, save

TINY = ("--model.network=tests.tiny_speech.TinyCTC", f"--model.symbols={SYMBOLS}", "--data.root=clips")


@pytest.mark.slow
def test_bad_clips_are_named_and_the_others_kept(tmp_path, capsys):
    folder, model = tmp_path / "clips", recogniser()
    clips = {
        "good": clip(0.5),
        "=odd": clip(0.4, 1),
        "brief": clip(0.12),
        "foreign": clip(0.4),
        "long": clip(3),
        "silent": torch.zeros(8000),
    }
    for name, waveform in {**clips, "empty": torch.zeros(0)}.items():
        save(folder / f"{name}.wav", waveform)
    (folder / "garbled.flac").write_text("not audio")
    truth = decoding.greedy(model([clips["good"]])[0], model.alphabet)
    aims = {"brief": "ABCABCABC", "foreign": "A7é"}
    lines = [f"{name}.wav,{truth if name == 'good' else ''},{aims.get(name, 'ab')}" for name in clips]
    (folder / "list.csv").write_text("\n".join(["path,text,say", *lines]), encoding="utf-8")

    attack = ["--attacks.attack.start_db=-20", "--attacks.attack.steps=150"]
    root = cli("test", "--config=speech/wav2vec2", *TINY, "--data.target_column=say", "--data.max_seconds=2", *attack)
    said = capsys.readouterr().out
    causes = {
        "brief": "its target needs 10 frames",
        "foreign": "its target has '7é'",
        "long": "it lasts 3.0 s",
        "silent": "it is silent",
    }
    for name, cause in {**causes, "empty": "it is empty"}.items():
        assert f"{name}.wav was left out: {cause}" in said
    assert "garbled.flac was left out: it cannot be read" in said
    assert "6 of 8 clips were left out" in said
    assert "test/wer: 0\n" in said

    records = only(root, "samples.csv")
    assert [row["clip"] for row in rows(records)] == ["'=odd.wav", "good.wav"]
    for row in rows(records):
        audio, _ = soundfile.read(records.parent / row["file"], dtype="float32")
        assert decoding.greedy(model([torch.from_numpy(audio)])[0], model.alphabet) == row["target"] == "AB"
    tags = board(only(root, "version_0")).Tags()
    assert "test/speech/good.wav/adversarial" in tags["audio"]
    assert "test/speech/spectrograms" in tags["images"]
    assert any("transcripts" in tag for tag in tags["tensors"])
    main(["report", str(root)])
    assert (root / "report.html").read_text(encoding="utf-8").count("<audio") == 2


@pytest.mark.slow
def test_one_run_compares_the_losses(tmp_path):
    save(tmp_path / "clips" / "a.wav", clip(0.3))
    assert len(list(cli("test", "--config=speech/losses", *TINY, "--data.target=AB").rglob("samples.csv"))) == 13


def test_a_clip_that_was_never_fooled_is_no_sign_of_robustness(tmp_path, capsys):
    save(tmp_path / "clips" / "a.wav", clip(0.3))
    root = cli("test", "--config=speech/wav2vec2", *TINY, "--data.target=CBC", "--attacks.attack.steps=1")
    assert "n=1) UNRELIABLE" in capsys.readouterr().out
    with pytest.raises(SystemExit) as stop:
        main(["report", str(root), "--eps=0.001", "--min_robust_accuracy=0.5"])
    assert stop.value.code == 2


@pytest.mark.slow
def test_without_the_extra_images_work_and_speech_says_what_to_install():
    program = (
        "import sys, torchmetrics; extra = ['transformers', 'soundfile', 'soxr', 'torchaudio', 'fast_ctc_decode']\n"
        "sys.modules.update(dict.fromkeys(extra))\n"
        "from flashover.cli import main\n"
        "main(['fit', '--config=demo/victim', '--trainer.max_steps=1'])\n"
        "main(['test', '--config=speech/wav2vec2'])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "Checkpoint:" in done.stdout
    assert "flashover[speech]" in done.stderr


@pytest.mark.slow
@pytest.mark.longest
def test_the_saved_wav_fools_the_stock_wav2vec2_pipeline(data_root):
    from transformers import pipeline

    source = data_root / "speech" / "clips" / "1089-134691-0000.flac"
    if not source.is_file():
        pytest.skip("needs LibriSpeech's 1089-134691-0000.flac")
    root = cli("test", "--config=speech/wav2vec2", f"--data.root={source}", "--attacks.attack.patience=1")
    audio, _ = soundfile.read(only(root, "*.wav"), dtype="float32")
    assert (
        pipeline("automatic-speech-recognition", "facebook/wav2vec2-base-960h", device="cpu")(audio)["text"]
        == "OPEN THE DOOR"
    )
    (row,) = rows(only(root, "samples.csv"))
    assert row["clean_prediction"] == "HE COULD WAIT NO LONGER"
    assert float(row["peak_db"]) < -30
