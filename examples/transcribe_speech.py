"""Writes down up to 30 seconds of English speech with Whisper. A stream holds both of its caches.

pip install ".[examples]"
optimum-cli export onnx --model openai/whisper-tiny whisper
python examples/transcribe_speech.py whisper speech.wav
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import abut

START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
MOST_TOKENS = 448


def transcribe(
    encoder: abut.Model, decoder: abut.Model, features: np.ndarray, start: list[int], end: int
) -> Iterator[int]:
    """Each likeliest next token, up to the one that ends the text."""
    heard = encoder.run({"input_features": features})["last_hidden_state"]
    stream, new = decoder.stream(initial={"encoder_hidden_states": heard}), start
    for _ in range(MOST_TOKENS - len(start)):
        inputs = {"input_ids": np.array([new]), "use_cache_branch": np.array([new is not start])}
        token = int(stream.run(inputs)["logits"][0, -1].argmax())
        if token == end:
            return
        yield token
        new = [token]


def main(folder: str, recording: str) -> None:
    import librosa
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(folder)
    samples, rate = librosa.load(recording, sr=processor.feature_extractor.sampling_rate)
    features = processor(samples, sampling_rate=rate, return_tensors="np").input_features
    encoder = abut.load(Path(folder, "encoder_model.onnx"))
    decoder = abut.load(Path(folder, "decoder_model_merged.onnx"))
    start, end = processor.tokenizer.convert_tokens_to_ids(START), processor.tokenizer.eos_token_id
    print(processor.decode(list(transcribe(encoder, decoder, features, start, end))).strip())


if __name__ == "__main__":
    main(*sys.argv[1:])
