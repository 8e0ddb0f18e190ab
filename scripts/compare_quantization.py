"""Perplexity and bytes of jkv's quantized weights beside llama.cpp's, on the same tokens. Prints JSON lines.

    python -m scripts.compare_quantization --llama-cpp BUILD/bin --gguf F16.gguf Q4_0.gguf --text TEXT

Any long text does; WikiText-2 is at huggingface.co/datasets/Salesforce/wikitext. Both sides score the
second half of each window, as llama-perplexity does. A GGUF file's bytes include its tokenizer.
"""

import json
import math
import re
import statistics
import subprocess
from pathlib import Path

import jkv
from jkv.bench.perplexity import read_windows
from jkv.kernels.cpu.library import thread_count
from jkv.options import EngineOptions
from jkv.planning.report import plan
from scripts.experiments import command_line

CONTEXT = 512


def llama_cpp(folder: Path, gguf: Path, text: Path, windows: int) -> dict[str, object]:
    flags = ["-m", gguf, "-f", text, "-c", CONTEXT, "-b", CONTEXT, "--chunks", windows, "-t", thread_count()]
    done = subprocess.run([folder / "llama-perplexity", *map(str, flags)], capture_output=True, text=True)
    if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", done.stderr + done.stdout)):
        raise SystemExit(f"llama-perplexity failed:\n{done.stderr[-2000:]}")
    return {"weights": gguf.name, "perplexity": float(found[1]), "bytes": gguf.stat().st_size}


def engine(model: str, weights: str, text: Path, windows: int) -> dict[str, object]:
    name, _, activations = weights.partition("+")
    options = {} if name == "bfloat16" else {"quantization": name, "quantize_activations": bool(activations)}
    with jkv.LLM(model, **options) as llm:
        prompts = read_windows(llm, text, CONTEXT, windows)
        results = llm.generate(prompts, jkv.SamplingParams(max_tokens=0, prompt_logprobs=0))
    scores = [score for result in results for score in result.prompt_logprobs[CONTEXT // 2 + 1 :]]
    size = plan(model, EngineOptions(**options))["weight_bytes"]
    return {"weights": f"jkv {weights}", "perplexity": math.exp(-statistics.fmean(scores)), "bytes": size}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "README.md")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument(
        "--weights", nargs="*", default=["bfloat16", "int8", "int4"], help="int4+8 has 8-bit activations"
    )
    parser.add_argument("--llama-cpp", type=Path, default=Path(), help="the folder with llama-perplexity")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="the same model's GGUF files")
    args = parser.parse_args()
    for weights in args.weights:
        print(json.dumps(engine(args.model, weights, args.text, args.windows)), flush=True)
    for gguf in args.gguf:
        print(json.dumps(llama_cpp(args.llama_cpp.resolve(), gguf, args.text, args.windows)), flush=True)


if __name__ == "__main__":
    main()
