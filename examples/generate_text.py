"""Answers a question with SmolLM2. Its key-value cache stays inside a stream, and grows in place.

pip install ".[examples]"
optimum-cli export onnx --model HuggingFaceTB/SmolLM2-135M-Instruct smollm2
python examples/generate_text.py smollm2 "Why is the sky blue?"
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import abut


def generate(stream: abut.Stream, prompt: list[int], end: int, most: int) -> Iterator[int]:
    """Each likeliest next token, up to the one that ends the text."""
    new, seen = prompt, 0
    for _ in range(most):
        inputs = {
            "input_ids": np.array([new]),
            "attention_mask": np.ones((1, seen + len(new)), np.int64),
            "position_ids": np.arange(seen, seen + len(new))[None],
        }
        token = int(stream.run(inputs)["logits"][0, -1].argmax())
        if token == end:
            return
        yield token
        new, seen = [token], seen + len(new)


def main(folder: str, question: str) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    stream = abut.load(Path(folder, "model.onnx")).stream()
    print(tokenizer.decode(list(generate(stream, prompt, tokenizer.eos_token_id, 200))))


if __name__ == "__main__":
    main(*sys.argv[1:])
