"""Phonemes for Piper, and Piper's speech for the models that listen."""

import json
from pathlib import Path

import numpy as np

from models.cache import cached, hub_file

VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
VOICE_RATE = 22_050
LISTENING_RATE = 16_000
# "The quick brown fox jumps over the lazy dog."
SENTENCE = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."


def phonemes(batch: int, length: int = len(SENTENCE)) -> dict[str, np.ndarray]:
    """`length` phonemes, with the start, blank and end marks that Piper expects, and its noise off."""
    repository, model = VOICE
    table = json.loads(hub_file(repository, f"{model}.json").read_bytes())["phoneme_id_map"]
    spoken = np.resize(list(SENTENCE + " "), length)
    ids = [table[symbol][0] for symbol in "_".join(["^", *spoken, "$"])]
    return {
        "input": np.array([ids] * batch, np.int64),
        "input_lengths": np.full(batch, len(ids), np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def _recording() -> np.ndarray:
    """The sentence at 16 kHz, spoken by Piper on onnxruntime."""

    def recipe(path: Path) -> None:
        import onnxruntime

        session = onnxruntime.InferenceSession(hub_file(*VOICE).resolve())
        wave = session.run(None, phonemes(batch=1))[0].ravel()
        positions = np.arange(0, len(wave), VOICE_RATE / LISTENING_RATE)
        np.save(path, np.interp(positions, np.arange(len(wave)), wave).astype(np.float32))

    return np.load(cached("speech.npy", recipe))


def chunks(batch: int) -> dict[str, np.ndarray]:
    """Silero's first call: 64 samples of context and 512 new ones a row, from the middle of a word."""
    wave = np.roll(_recording(), -LISTENING_RATE // 2)
    return {
        "input": np.resize(wave, (batch, 64 + 512)),
        "state": np.zeros((2, batch, 128), np.float32),
        "sr": np.array(LISTENING_RATE, np.int64),
    }


def log_mel(batch: int) -> dict[str, np.ndarray]:
    """Whisper's features for 30 seconds: 80 mel bands by 3,000 frames. Each row starts a second later."""
    configuration = json.loads(hub_file("openai/whisper-tiny", "preprocessor_config.json").read_bytes())
    window, hop = configuration["n_fft"], configuration["hop_length"]
    wave = np.resize(_recording(), configuration["n_samples"])
    padded = np.pad(wave, window // 2, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, window)[::hop][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(window + 1)[:-1])) ** 2
    level = np.log10(np.maximum(np.array(configuration["mel_filters"]) @ power.T, 1e-10))
    features = (np.maximum(level, level.max() - 8) + 4) / 4
    rows = [np.roll(features, -row * LISTENING_RATE // hop, axis=1) for row in range(batch)]
    return {"input_features": np.array(rows, np.float32)}
