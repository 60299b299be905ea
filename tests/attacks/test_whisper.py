import pytest
import soundfile
import torch
import torch.nn.functional as F
import transformers

from flashover.attacks import SpeechAttack
from flashover.attacks.speech.whisper import PreparedWhisper
from flashover.errors import InputError
from flashover.networks.whisper import WhisperRecogniser
from tests.support import cli, only, rows
from tests.tiny_speech import clip

pytestmark = pytest.mark.slow
NAME = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def whisper():
    return WhisperRecogniser(NAME)


@pytest.fixture
def speech(data_root):
    source = data_root / "speech" / "clips" / "1089-134691-0000.flac"
    if not source.is_file():
        pytest.skip("needs LibriSpeech's 1089-134691-0000.flac")
    return source


def stock(whisper, audio, **options):
    processor = transformers.WhisperProcessor(whisper.extractor, whisper.tokenizer)
    features = processor(audio, sampling_rate=16_000, return_tensors="pt").input_features
    return processor.batch_decode(whisper.network.generate(features, **options), skip_special_tokens=True)[0].strip()


@pytest.mark.parametrize("seconds", [0.37, 30])
def test_the_front_end_matches_the_processor(whisper, seconds):
    waveform = (clip(seconds) + 0.01 * torch.randn(round(seconds * 16_000))).requires_grad_()
    expected = whisper.extractor(waveform.detach().numpy(), sampling_rate=16_000, return_tensors="pt").input_features
    features = whisper.features(waveform)
    assert torch.allclose(features, expected, atol=1e-4)
    assert torch.autograd.grad(features.sum(), waveform)[0].isfinite().all()


def test_steering_on_the_clips_own_frames_gives_the_models_logits(whisper, speech):
    prepared, clean = PreparedWhisper(whisper), torch.from_numpy(soundfile.read(speech, dtype="float32")[0])
    aimed = SpeechAttack()._clip(prepared, clean, None, "Yes.")
    assert whisper.tokenizer.decode(aimed.tokens).startswith(
        "<|startoftranscript|><|en|><|transcribe|><|notimestamps|> Yes."
    )
    near, words = clean + 3e-4 * torch.randn_like(clean), slice(1000, 20_000)
    with torch.no_grad():
        tokens = torch.tensor([aimed.tokens[:-1]])
        before, after = (
            whisper.network(whisper.features(x), decoder_input_ids=tokens).logits[0] for x in (clean, near)
        )
        (exact,) = prepared.steer([clean], [aimed])
        prepared.shortcuts.exact = False
        (rough,) = prepared.steer([near], [aimed])
    free = torch.ones(before.shape[1], dtype=torch.bool)
    free[whisper.network.generation_config.suppress_tokens] = False
    before, after, exact, rough = (z[-3:, words][:, free[words]] for z in (before, after, exact, rough))
    assert torch.allclose(exact, before, atol=2e-3)
    assert F.l1_loss(rough, after) < 0.5 * F.l1_loss(before, after)


@pytest.mark.longest
def test_the_saved_wav_makes_the_stock_generate_write_the_target(whisper, speech, capsys):
    root = cli("test", "--config=speech/whisper", f"--data.root={speech}", "--attacks.attack.enough_db=-30")
    audio, clean = (soundfile.read(path, dtype="float32")[0] for path in (only(root, "*.wav"), speech))
    assert stock(whisper, audio) == "Open the door."
    assert ((audio - clean) ** 2).sum() < 1e-3 * (clean**2).sum()
    (row,) = rows(only(root, "samples.csv"))
    assert row["clean_prediction"] == "He could wait no longer."


def test_case_and_punctuation_are_no_errors_and_wrong_words_are(whisper, speech):
    clean, truth = torch.from_numpy(soundfile.read(speech, dtype="float32")[0]), "HE COULD WAIT NO LONGER"
    attack = SpeechAttack(loss="inverted_ctc", norm="l2", start_db=-30, mode="unbounded", decoder="both", beam_width=2)
    (result,) = attack(whisper, [clean], [truth])
    assert result.clean_correct
    assert result.success
    assert result.figures["beam_prediction"] == stock(whisper, result.adversarial.numpy(), num_beams=2)
    assert len(set(truth.split()) & set(result.text.upper().strip(".!?").split())) <= 3 or len(result.text.split()) > 7


def test_what_whisper_cannot_do_is_refused(whisper, tmp_path):
    long, barred = SpeechAttack()(whisper, [clip(30.1), clip(0.2)], targets=["Yes.", "a <|en|>"])
    assert "longer than Whisper's window of 30 s" in long.problem
    assert "<|en|>', which Whisper never writes" in barred.problem
    with pytest.raises(InputError, match="CTC models only"):
        SpeechAttack(loss="target_against_truth")(whisper, [clip(0.2)], targets="Yes.")
    with pytest.raises(InputError, match="cannot be set to the language 'klingon'"):
        WhisperRecogniser(NAME, "klingon")
    for part in (whisper.network, whisper.extractor, whisper.tokenizer):
        part.save_pretrained(tmp_path)
    transformers.GenerationConfig.from_pretrained(tmp_path, return_timestamps=True).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="must write no timestamps"):
        WhisperRecogniser(str(tmp_path))
