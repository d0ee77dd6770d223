"""Whole PyTorch models with abut.cat assigned over torch.cat, and without.

pip install timm transformers
python benchmarks/assigned.py
"""

import functools

import timm
import torch
from networks import median_times
from transformers import AutoModelForCausalLM

import abut

CATS = {"PyTorch": torch.cat, "abut": abut.cat}


def with_cat(cat, work, x):
    torch.cat = cat
    return work(x)


@torch.inference_mode()
def main():
    network = timm.create_model("densenet121.ra_in1k", pretrained=True).eval()
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    options = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    images = torch.rand(4, 3, 224, 224)
    for name, work, x in (
        ("DenseNet-121", network, images[:1]),
        ("at batch 4", network, images),
        ("channels last", network, images.contiguous(memory_format=torch.channels_last)),
        (
            "GPT-2, 12 tokens after 300",
            functools.partial(model.generate, **options),
            torch.arange(1, 301)[None],
        ),
    ):
        calls = {who: functools.partial(with_cat, cat, work) for who, cat in CATS.items()}
        assert torch.equal(*(call(x) for call in calls.values()))
        theirs, ours = median_times(calls, x, 7).values()
        print(f"{name}: {theirs:.1f} ms, and {ours:.1f} with abut.cat")


if __name__ == "__main__":
    main()
