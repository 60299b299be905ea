"""Hugging Face CTC models of a few random layers, saved as their authors save them."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers

from flashover.attacks import SpeechAttack
from flashover.attacks.speech import shortcuts
from flashover.attacks.speech.prepared import PreparedRecogniser
from flashover.errors import InputError
from flashover.lightning_modules import SpeechVictim
from flashover.models.tuning import frozen_twin
from flashover.networks.recognisers import HubRecogniser
from tests.tiny_speech import clip

x86 = pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="needs oneDNN's 8-bit products")


def tokenizer_in(folder, delimiter):
    special = {"unk_token": "[UNK]", "pad_token": "[PAD]", "bos_token": None, "eos_token": None}
    return transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json", word_delimiter_token=delimiter, **special)


def saved(folder, delimiter="|", width=32, family="Wav2Vec2", **options):
    folder.mkdir()
    symbols = dict.fromkeys(["A", "B", delimiter, "|", "[UNK]", "[PAD]"])
    (folder / "vocab.json").write_text(json.dumps({symbol: n for n, symbol in enumerate(symbols)}))
    tokenizer = tokenizer_in(folder, delimiter)
    transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(folder)
    config = getattr(transformers, f"{family}Config")(
        **{"conv_dim": [width] * 3, "conv_kernel": [80, 3, 2], "conv_stride": [80, 2, 2], "num_hidden_layers": 1},
        **{"hidden_size": width, "intermediate_size": width, "num_attention_heads": 2, "num_conv_pos_embeddings": 4},
        **{"vocab_size": len(symbols), "pad_token_id": tokenizer.pad_token_id, "initializer_range": 0.1, **options},
    )
    torch.manual_seed(0)
    getattr(transformers, f"{family}ForCTC")(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("delimiter", "target"), [("_", "A| B"), ("<sp>", "A B")])
def test_another_word_delimiter_is_a_space_to_the_models_own_tokenizer(tmp_path, delimiter, target):
    name = saved(tmp_path / "model", delimiter)
    (result,) = SpeechAttack(start_db=-10, mode="unbounded")(HubRecogniser(name), [clip(0.2)], targets=target)
    extractor, model = transformers.Wav2Vec2FeatureExtractor(), transformers.AutoModelForCTC.from_pretrained(name)
    logits = model(**extractor(result.adversarial.numpy(), sampling_rate=16_000, return_tensors="pt")).logits
    assert tokenizer_in(tmp_path / "model", delimiter).batch_decode(logits.argmax(2)) == [target]


def test_a_model_with_a_language_model_loads_and_says_that_it_is_unused(tmp_path, caplog):
    plain = SpeechVictim(name := saved(tmp_path / "model")).eval()
    assert "language model" not in caplog.text
    for file in (tmp_path / "model").glob("*config.json"):
        file.write_text(file.read_text().replace('"Wav2Vec2Processor"', '"Wav2Vec2ProcessorWithLM"'))
    (tmp_path / "model" / "alphabet.json").write_text("{}")
    with pytest.raises((ImportError, OSError, ValueError)):
        transformers.AutoProcessor.from_pretrained(name)
    assert SpeechVictim(name).eval().network.transcribe(clip(0.3)) == plain.network.transcribe(clip(0.3)) != ""
    assert "judged, without it" in caplog.text
    with pytest.raises(InputError, match="Only Whisper takes a language"):
        SpeechVictim(name, language="en")


def logits_and_gradient(network, waveform):
    leaf = waveform.clone().requires_grad_()
    (logits,) = network([leaf])
    return logits.detach(), torch.autograd.grad(logits.log_softmax(1)[:, 0].sum(), leaf)[0]


@x86
@pytest.mark.parametrize(
    "options", [{}, {"family": "Hubert", "feat_extract_norm": "layer", "conv_bias": True}, {"family": "WavLM"}]
)
def test_the_eight_bit_copy_follows_the_model(tmp_path, options):
    model, state = HubRecogniser(saved(tmp_path / "model", width=256, **options)).eval(), shortcuts.Shortcuts()
    shortcuts.quicken(quick := frozen_twin(model), state)
    clean, near = clip(0.21), clip(0.21) + 0.02 * clip(0.21, 1)
    (before, _), (after, gradient) = (logits_and_gradient(model, x) for x in (clean, near))
    assert torch.allclose(logits_and_gradient(quick, clean)[0], before, atol=1e-3)
    state.exact = False
    logits, rough = logits_and_gradient(quick, near)
    assert 0 < (logits - after).norm() < 0.1 * (after - before).norm()
    assert F.cosine_similarity(rough, gradient, 0) > 0.98


def test_damping_scales_the_feed_forward_gradient_and_leaves_the_model_alone(tmp_path):
    model, state = HubRecogniser(saved(tmp_path / "model")).eval(), shortcuts.Shortcuts()
    shortcuts.damp(damped := frozen_twin(model), state)
    logits, gradient = logits_and_gradient(model, clip(0.2))
    assert torch.allclose(logits_and_gradient(damped, clip(0.2))[1], gradient, atol=1e-4)
    state.damping = 0.25
    assert torch.allclose(logits_and_gradient(damped, clip(0.2))[0], logits, atol=1e-4)
    x = torch.randn(1, 3, 32, requires_grad=True)
    blocks = (network.network.base_model.encoder.layers[0].feed_forward for network in (model, damped))
    whole, share = (torch.autograd.grad(block(x).sum(), x)[0] for block in blocks)
    assert torch.allclose(share, 0.25 * whole, atol=1e-6)
    assert torch.equal(logits_and_gradient(model, clip(0.2))[1], gradient)


@pytest.mark.slow
def test_a_clip_does_not_depend_on_the_one_before(tmp_path):
    model, attack = (
        HubRecogniser(saved(tmp_path / "model", width=256)),
        SpeechAttack(start_db=-10, patience=2, steps=40),
    )
    _, second = attack(prepared := PreparedRecogniser(model), [clip(0.3), clip(0.2, 1)], targets="AB")
    (alone,) = attack(prepared, [clip(0.2, 1)], targets="AB")
    assert second.success
    assert (second.adversarial - alone.adversarial).abs().max() <= 2 / 32768


@pytest.fixture
def name(tmp_path):
    """Before the `gpu` fixture, since transformers cannot be imported on the pretend device."""
    return saved(tmp_path / "model")


def test_clips_that_share_a_gpu_decode_to_the_target_on_the_cpu(name, gpu):
    attack = SpeechAttack(start_db=-10, mode="unbounded", steps=50)
    results = attack(HubRecogniser(name).cuda(), [clip(0.2).cuda(), clip(0.25, 1).cuda()], targets="AB")
    assert [HubRecogniser(name).eval().transcribe(result.adversarial.cpu()) for result in results] == ["AB", "AB"]
