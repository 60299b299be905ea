import itertools
import math

import pytest
import torch

from flashover.attacks import SpeechAttack
from flashover.attacks.speech import decoding
from flashover.attacks.speech.alignments import align
from flashover.attacks.speech.losses import LOSSES, Frames
from flashover.attacks.speech.prepared import PreparedRecogniser
from flashover.networks.alphabet import Alphabet
from flashover.networks.recognisers import HubRecogniser
from tests.support import needs_cuda
from tests.tiny_speech import clip, recogniser

# Three frames over (blank, A, B). The target is "A" along the path (blank, A, A), and the truth is "B".
P = [[0.5, 0.3, 0.2], [0.1, 0.3, 0.6], [0.2, 0.7, 0.1]]
PATH = [0, 1, 1]
ALPHABET = Alphabet("-AB")
S = math.log(0.5 * 0.3 * 0.7)
D_LOGITS = [math.log(0.3 / 0.5), math.log(0.6 / 0.3), math.log(0.2 / 0.7)]


def collapsed(path):
    return [token for token, _ in itertools.groupby(path) if token]


def text_probability(tokens, table=P):
    paths = (path for path in itertools.product(range(3), repeat=len(table)) if collapsed(path) == tokens)
    return sum(math.prod(row[token] for row, token in zip(table, path, strict=True)) for path in paths)


@pytest.mark.parametrize(
    ("name", "on", "kappa", "expected"),
    [
        ("max_min", "logits", 0, sum(D_LOGITS)),
        ("max_min", "probabilities", 0, -0.2 + 0.3 - 0.5),
        ("ctc", "logits", 0, -math.log(text_probability([1]))),
        ("carlini_wagner", "logits", 1, D_LOGITS[0] + D_LOGITS[1] - 1),
        ("carlini_wagner", "probabilities", 0.25, -0.2 + 0.3 - 0.25),
        ("adaptive_kappa", "logits", 0.5, -0.5 * math.log(1.5) + math.log(2) - 0.5 * math.log(2)),
        ("adaptive_kappa", "probabilities", 1, -0.1 + 0.3 - 0.1),
        ("worst_frame", "logits", 0, math.log(2)),
        ("worst_frame", "probabilities", 0, 0.3),
        ("single_path_ctc", "logits", 0, -S),
        ("log_probabilities", "logits", 0, -S),
        ("cumulative_log_probabilities", "logits", 0, -S),
        ("inverted_ctc", "logits", 0, math.log(text_probability([2]))),
        ("greedy_difference", "logits", 2, math.log(0.5 * 0.6 * 0.7) - 2 * S),
        ("target_against_truth", "logits", 0, -math.log(text_probability([1])) + 0.1 * math.log(text_probability([2]))),
        ("target_only", "logits", 0, -S),
        ("target_only", "probabilities", 0, -1.5),
        ("weighted_max_min", "logits", 0, 0.5 * -0.2 + 0.7 * 0.3 + 0.3 * -0.5),
    ],
)
def test_each_loss_has_its_worked_value(name, on, kappa, expected):
    frames = Frames(torch.tensor(P).log(), 0, [1], [2], lambda: torch.tensor(PATH), on)
    assert float(LOSSES[name](frames, kappa)) == pytest.approx(expected, abs=1e-5)


def test_the_three_forms_of_the_path_loss_are_one_function():
    logits, path = (
        torch.randn(12, 5, dtype=torch.float64, requires_grad=True),
        torch.tensor([0, 1, 1, 0, 2, 0, 0, 3, 3, 0, 4, 0]),
    )
    log_p = logits.log_softmax(1)
    # With every other symbol all but impossible, CTC's sum over alignments has one term.
    held = log_p.where(torch.eye(5)[path].bool(), -1e4)
    ctc = torch.nn.functional.ctc_loss(held[:, None], torch.tensor([[1, 2, 3, 4]]), [12], [4], reduction="sum")
    running = -log_p[torch.arange(12), path].cumsum(0)[-1]
    ours = LOSSES["log_probabilities"](Frames(logits, 0, [], [], lambda: path), 0)
    assert torch.allclose(ours, ctc)
    assert torch.allclose(ours, running)
    assert len(LOSSES) == 13


def test_the_worst_frame_loss_also_moves_frames_that_are_nearly_as_bad():
    logits = torch.tensor([[0.0, 3.0], [0.0, 2.9], [0.0, -20.0]], requires_grad=True)
    (gradient,) = torch.autograd.grad(
        LOSSES["worst_frame"](Frames(logits, 0, [], [], lambda: torch.zeros(3).long()), 0), logits
    )
    share = 1 / (1 + math.exp(-0.1))
    assert gradient[:, 1].tolist() == pytest.approx([share, 1 - share, 0], abs=1e-6)


def test_alignments():
    logits, doubled = torch.zeros(17, 3), [1, 1]
    assert align("sparse", logits, doubled, 0).tolist() == [0] * 4 + [1, 0, 0, 0] + [0] * 4 + [1, 0, 0, 0, 0]
    assert align("mid", logits, doubled, 0).tolist() == [0] * 4 + [1, 1, 0, 0] + [0] * 4 + [1, 1, 0, 0, 0]
    assert align("dense", logits, doubled, 0).tolist() == [0] * 4 + [1] * 4 + [0] * 4 + [1] * 4 + [0]
    logits = torch.randn(6, 3)
    paths = [path for path in itertools.product(range(3), repeat=6) if collapsed(path) == [1, 1, 2]]
    assert tuple(align("forced", logits, [1, 1, 2], 0).tolist()) == max(
        paths, key=lambda path: logits[range(6), path].sum()
    )


def test_beam_search_finds_the_likeliest_text_where_greedy_does_not():
    table = [[0.4, 0.35, 0.25]] * 2
    assert text_probability([1], table) > text_probability([], table)
    assert decoding.greedy(torch.tensor(table).log(), ALPHABET) == ""
    assert decoding.beam(torch.tensor(table).log(), ALPHABET, 10) == "A"
    assert decoding.beam(torch.tensor(table).log().roll(-1, 1), Alphabet("AB-", blank=2), 10) == "A"


def test_text_is_fitted_to_the_alphabet():
    alphabet = Alphabet("-|ABC'")
    assert alphabet.fitted("  a’b \t c\n") == "A'B C"
    assert alphabet.spoken("A, b-c!") == "A B C"
    assert Alphabet("-|abc").fitted("AB") == "ab"


def heard(model, waveform, decoder=decoding.greedy, *more):
    return decoder(model([waveform])[0], model.alphabet, *more)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss": "carlini_wagner"},
        {"norm": "l2"},
        {"mode": "unbounded"},
        {"decoder": "both", "loss": "log_probabilities"},
        {"decoder": "beam", "loss": "ctc"},
        {"loss": "carlini_wagner", "alignment": "dense", "ctc_steps": 0},
    ],
)
@pytest.mark.slow
def test_the_sixteen_bit_audio_decodes_to_the_target(settings):
    model, clean = recogniser(), clip(0.4)
    (result,) = SpeechAttack(start_db=-20, steps=200, **settings)(model, [clean], targets=" a  bb")
    assert result.success
    assert torch.equal(result.adversarial, (result.adversarial * 32768).to(torch.int16) / 32768)
    if settings.get("decoder") != "beam":
        assert heard(model, result.adversarial) == "A BB"
    if "decoder" in settings:
        assert heard(model, result.adversarial, decoding.beam, 10) == "A BB"
    delta = result.adversarial - clean
    assert result.figures["peak_db"] == pytest.approx(20 * math.log10(delta.abs().max() / clean.abs().max()), abs=0.05)
    assert result.figures["snr_db"] == pytest.approx(
        10 * math.log10(clean.square().sum() / delta.square().sum()), abs=0.05
    )


def test_the_radius_shrinks():
    first, shrunk = (
        SpeechAttack(start_db=-5, patience=n, rate=0.3, steps=200)(recogniser(), [clip(0.4)], targets="AB")[0]
        for n in (1, 30)
    )
    assert shrunk.distance < 0.8 * first.distance


def test_untargeted_and_failure():
    model, clean = recogniser(), clip(0.4)
    (result,) = SpeechAttack(loss="inverted_ctc", steps=50)(model, [clean])
    assert result.success
    assert result.text != result.truth == heard(model, clean)
    (failed,) = SpeechAttack(steps=1)(model, [clean], targets="ABC")
    assert (failed.success, failed.distance, failed.text) == (False, math.inf, heard(model, clean))


@pytest.mark.parametrize("together", [None, True])
@pytest.mark.slow
def test_a_clip_does_not_depend_on_its_batch_mates(together):
    attack, clips = SpeechAttack(start_db=-20, steps=60), [clip(0.3, 1), clip(0.7, 2), clip(0.45, 3)]
    batch = attack(PreparedRecogniser(recogniser(), together), clips, targets="AB")
    for waveform, result in zip(clips, batch, strict=True):
        (alone,) = attack(recogniser(), [waveform], targets="AB")
        assert result.success
        assert (result.adversarial - alone.adversarial).abs().max() <= 2 / 32768


@needs_cuda
def test_clips_on_a_gpu_decode_to_the_target_on_the_cpu():
    clips = [clip(0.3, 1).cuda(), clip(0.7, 2).cuda()]
    results = SpeechAttack(start_db=-20, steps=100)(recogniser().cuda(), clips, targets="AB")
    assert [heard(recogniser(), result.adversarial.cpu()) for result in results] == ["AB", "AB"]


@pytest.mark.slow
def test_wav2vec2_gives_each_clip_of_a_batch_its_own_logits():
    model, clips = HubRecogniser().eval(), [clip(1.0, 1), clip(0.6, 2)]
    with torch.no_grad():
        alone = model(clips)
        together = model(clips, [len(logits) for logits in alone])
    assert all(torch.allclose(a, b, atol=0.01) for a, b in zip(alone, together, strict=True))
