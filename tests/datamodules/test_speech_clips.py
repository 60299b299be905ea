from pathlib import Path

import pytest
import soundfile
import torch

from flashover.datamodules import SpeechClips
from flashover.errors import InputError
from tests.tiny_speech import clip, save


def clips(root, **settings):
    return [each for batch in SpeechClips(root, **settings).test_dataloader() for each in batch]


def test_any_format_rate_and_channels_give_the_same_clip(tmp_path):
    save(tmp_path / "a.wav", clip(1.0))
    save(tmp_path / "b.FLAC", clip(1.0, rate=44_100)[:, None].repeat(1, 2), 44_100)
    save(tmp_path / "a.mp3", clip(1.0, rate=48_000), 48_000)
    found = {each["name"]: each["waveform"] for each in clips(tmp_path)}
    assert sorted(found) == ["a.mp3", "a~2.wav", "b.FLAC"]
    for waveform in found.values():
        assert torch.cosine_similarity(waveform[:15_000], clip(1.0)[:15_000], 0) > 0.99


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.csv", 'path,transcript,say\nclips/é.wav,"Hello, ""you""",GO\n'),
        ("m.csv", '\ufeffMy clips;;\r\n\r\n Path ;Transcript;Say\r\nclips\\é.wav;"Hello, ""you""";GO\r\n;;\r\n'),
        ("m.tsv", 'client_id\tpath\tsentence\tsay\n1\té.wav\tHello, "you"\tGO\n'),
        ("m.tsv", 'path\ttext\tsay\r\nclips/é.wav\t"Hello, ""you"""\tGO\r\n'),
    ],
    ids=["clean", "spreadsheet", "Common Voice", "spreadsheet TSV"],
)
@pytest.mark.parametrize("by_folder", [False, True])
def test_manifests(name, text, by_folder, tmp_path):
    save(tmp_path / "clips" / "é.wav", clip(0.2))
    (tmp_path / name).write_bytes(text.encode())
    (found,) = clips(tmp_path if by_folder else tmp_path / name, target_column="say")
    assert (found["name"], found["transcript"], found["target"], found["problem"]) == (
        "clips/é.wav",
        'Hello, "you"',
        "GO",
        None,
    )


def test_librispeech_layout_shortest_first_with_drawn_targets(tmp_path):
    for n in range(8):
        save(tmp_path / "1" / "2" / f"1-2-{n}.flac", clip(1 - n / 10))
    (tmp_path / "1" / "2" / "1-2.trans.txt").write_text("".join(f"1-2-{n} TEXT {n}\n" for n in range(8)))
    found = clips(tmp_path, target=["X", "Y"])
    assert [each["transcript"] for each in found] == [f"TEXT {n}" for n in reversed(range(8))]
    assert {each["target"] for each in found} == {"X", "Y"}


def test_an_empty_folder_and_an_unquoted_comma_are_refused(tmp_path):
    with pytest.raises(InputError, match="no clips"):
        clips(tmp_path)
    (tmp_path / "m.csv").write_text("path,text\na.wav,Hello, you\n")
    with pytest.raises(InputError, match="more cells"):
        clips(tmp_path / "m.csv")


def test_no_clip_vanishes_and_no_two_share_a_wav(tmp_path):
    for name in ("a.wav", "a.aiff", "a~2.flac", "A.ogg"):
        soundfile.write(tmp_path / name, clip(0.2).numpy(), 16_000)
    (tmp_path / "b.m4a").write_bytes(b"from a phone")
    found = {each["name"]: each["problem"] for each in clips(tmp_path)}
    assert "convert .m4a" in found.pop("b.m4a")
    assert list(found.values()) == [None] * 4
    assert "a~2.flac" in found
    assert len({Path(name).stem.casefold() for name in found}) == 4


@pytest.mark.parametrize("scale", [1, 2**15])
def test_a_float_wav_at_either_scale_is_the_same_clip(scale, tmp_path):
    soundfile.write(tmp_path / "a.wav", scale * clip(0.2).numpy(), 16_000, "FLOAT")
    assert torch.equal(clips(tmp_path)[0]["waveform"], clip(0.2))


def test_a_float_wav_that_is_too_loud_is_turned_down_and_not_clipped(tmp_path):
    full = clip(0.2) / clip(0.2).abs().max()
    soundfile.write(tmp_path / "a.wav", 3 * full.numpy(), 16_000, "FLOAT")
    assert torch.allclose(clips(tmp_path)[0]["waveform"], full)


@pytest.mark.parametrize(
    ("rows", "transcripts"),
    [
        ('a.wav\t"one\r\ntwo"\tGO\r\nb.wav\t"a\tb"\tGO', ["one\ntwo", "a\tb"]),
        ('a.wav\t"one\tGO\nb.wav\ttwo"\tGO\n', ['"one', 'two"']),
        ('a.wav\t"one" he said\tGO\nb.wav\tone\u2028two\tGO\n', ['"one" he said', "one\u2028two"]),
    ],
    ids=["spreadsheet", "stray quotation marks", "Common Voice"],
)
def test_quotation_marks_and_line_breaks_in_a_tsv(rows, transcripts, tmp_path):
    (tmp_path / "m.tsv").write_bytes(f"path\ttext\tsay\n{rows}".encode())
    found = clips(tmp_path / "m.tsv", target_column="say")
    assert [(each["transcript"], each["target"]) for each in found] == [(text, "GO") for text in transcripts]
