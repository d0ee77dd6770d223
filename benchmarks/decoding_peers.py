"""SmolLM2 in float32, beside the engines that need files of their own.

python benchmarks/decoding_peers.py FOLDER PEER [--device NAME] [--threads N] [--source NAME]

| PEER | needs |
| transformers | torch; it runs on the same device as abut |
| genai | onnxruntime-genai, whose builder makes its model |
| llama.cpp | gguf, and llama-bench on the path, which times random tokens and shows no result |
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import decoding
import torch
from decoding import TOKENS, generate
from transformers import AutoModelForCausalLM

import abut

SOURCE, LENGTHS = decoding.TEXTS["smollm2"]


def transformers(options):
    device = "cpu" if options.device == "cpu" else "cuda"
    model = AutoModelForCausalLM.from_pretrained(options.source).float().to(device)
    torch.set_num_threads(options.threads)

    @torch.inference_mode()
    def tokens(new):
        cache = None
        for _ in range(TOKENS):
            result = model(torch.tensor([new], device=device), past_key_values=cache)
            new, cache = [int(result.logits[0, -1].argmax())], result.past_key_values
            yield new[0]

    return tokens


def genai(options):
    import onnxruntime_genai as genai

    if not (folder := options.folder / "smollm2.genai").exists():
        build = ["-m", options.source, "-o", folder, "-p", "fp32", "-e", "cpu"]
        subprocess.run(
            [sys.executable, "-m", "onnxruntime_genai.models.builder", *build], check=True
        )
    config, threads = genai.Config(str(folder)), {"intra_op_num_threads": options.threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": threads}}}))
    model = genai.Model(config)

    def tokens(prompt):
        settings, length = genai.GeneratorParams(model), len(prompt) + TOKENS
        settings.set_search_options(max_length=length, do_sample=False)
        (generator := genai.Generator(model, settings)).append_tokens(prompt)
        for _ in range(TOKENS):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return tokens


def to_gguf(source, path, kind):
    """Without a vocabulary, and with the rows of queries and keys unsorted: fit only for timing."""
    import gguf

    model, writer = AutoModelForCausalLM.from_pretrained(source), gguf.GGUFWriter(path, "llama")
    config, kind = model.config, gguf.GGMLQuantizationType[kind]
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        own = kind if weight.ndim > 1 else gguf.GGMLQuantizationType.F32
        values = gguf.quantize(weight.detach().float().numpy(), own)
        writer.add_tensor(names.get_name(name, [".weight"]), values, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def llama_cpp(options, length):
    """Its cache is in float16. With bfloat16 weights it also rounds what it multiplies them by."""
    for kind in ("F32", "BF16"):
        if not (path := options.folder / f"smollm2.{kind}.gguf").exists():
            to_gguf(options.source, path, kind)
        common = f"-t {options.threads} -fa 0,1 -r 2 -o json".split()
        for what, sizes in (
            (f"a prompt of {length}", f"-p {length} -n 0"),
            ("each token after it", f"-p 0 -n {TOKENS} -d {length}"),
        ):
            command = ["llama-bench", "-m", path, *common, *sizes.split()]
            runs = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
            milliseconds = min(run["avg_ns"] / (run["n_gen"] or 1) for run in runs) / 1e6
            print(f"{what}: llama.cpp in {kind} {milliseconds:.4g} ms", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("peer", choices=["transformers", "genai", "llama.cpp"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--source", default=SOURCE, help="what the ONNX file was exported from")
    options = parser.parse_args()
    path = options.folder / "smollm2.onnx"
    model = abut.load(path, device=options.device, threads=options.threads, fallback=False)
    engines = {"abut": lambda prompt: generate(model.stream(), prompt, -1, TOKENS)}
    if options.peer != "llama.cpp":
        engines[options.peer] = {"transformers": transformers, "genai": genai}[options.peer](
            options
        )
    for length in LENGTHS:
        prompt = decoding.prompt_of(options.source, length)
        times, _ = decoding.timed({x: lambda f=f, p=prompt: f(p) for x, f in engines.items()})
        decoding.show(f"a prompt of {length}", times, 0)
        decoding.show("each token after it", times, 1)
        if options.peer == "llama.cpp":
            llama_cpp(options, length)


if __name__ == "__main__":
    main()
