import sys
from types import SimpleNamespace

import numpy as np
import pytest

from rpl_jax import InputError, embed
from rpl_jax.synthesis import piper_voices


@pytest.fixture
def piper():
    return pytest.importorskip("piper", reason="needs the piper extra")


def test_real_synthesis_is_seeded(piper):
    def synthesize_clips(seed):
        return piper_voices("en_US-ljspeech-medium", clips=1, texts=["Good morning."], seed=seed)

    try:
        clips = synthesize_clips(0)
    except InputError as error:
        if "cannot be downloaded" not in str(error):
            raise
        pytest.skip(str(error))
    assert embed(clips, encoder="logmel").speakers.tolist() == ["en_US-ljspeech-medium-0"]
    assert 0.4 < clips.audio[0].estimate_seconds() < 3
    cache_key = clips.audio[0].compute_cache_key()
    assert synthesize_clips(0).audio[0].compute_cache_key() == cache_key
    assert synthesize_clips(1).audio[0].compute_cache_key() != cache_key


def test_speakers_are_drawn_from_a_multi_speaker_voice(piper, monkeypatch):
    def synthesize_chunks(text, settings):
        yield SimpleNamespace(audio_int16_array=np.full(len(text), settings.speaker_id, np.int16))

    config = SimpleNamespace(num_speakers=904, sample_rate=22_050)
    model = SimpleNamespace(config=config, synthesize=synthesize_chunks)
    monkeypatch.setattr(piper.PiperVoice, "load", lambda *files: model)
    clips = piper_voices("voices/many.onnx", speakers=5, clips=2)
    assert len(set(clips.speakers)) == 5
    assert clips.speakers.tolist() == [f"many-{clip.samples[0]}" for clip in clips.audio]


def test_a_missing_voice_is_reported(piper, tmp_path):
    with pytest.raises(InputError, match=r"missing\.onnx: cannot be read as a Piper voice"):
        piper_voices(tmp_path / "missing.onnx")
    with pytest.raises(InputError, match=r"neither an \.onnx file nor a voice"):
        piper_voices("john")


def test_a_missing_piper_package_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "piper", None)
    with pytest.raises(InputError, match="pip install piper-tts"):
        piper_voices()
