"""Saves a GPT-2 small with random weights, and times transformers on it, in seconds.

The arguments are a folder, and JSON with `prompt`, `steps` and `mode`, which is `eager` or `compiled`.
"""

import json
import sys
import time

import torch
from timing import median_seconds
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.utils import logging

FOLDER, TASK = sys.argv[1], json.loads(sys.argv[2])
# With a static cache, `generate` compiles the decode step and replays it as a CUDA graph.
OPTIONS = {"cache_implementation": "static"} if TASK["mode"] == "compiled" else {}


def generate(count: int, **options: str) -> list[int]:
    prompt = torch.tensor([TASK["prompt"]], device="cuda")
    mask = torch.ones_like(prompt)
    output = model.generate(prompt, attention_mask=mask, max_new_tokens=count, do_sample=False, **options)
    tokens: list[int] = output[0, prompt.shape[1] :].tolist()
    return tokens


logging.disable_progress_bar()
torch.manual_seed(0)
# With no end-of-text token, it always gives as many tokens as it is asked for.
GPT2LMHeadModel(GPT2Config(eos_token_id=None)).save_pretrained(FOLDER)

torch.empty(1, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
model = GPT2LMHeadModel.from_pretrained(FOLDER).to("cuda")
torch.cuda.synchronize()
loading = time.perf_counter() - start
# One token has no decode step, so a static cache would gain nothing.
generate(1)
cold = time.perf_counter() - start

# Its other way to load. This one finds the process warm, which is to its advantage.
start = time.perf_counter()
GPT2LMHeadModel.from_pretrained(FOLDER, device_map="cuda")
torch.cuda.synchronize()
saved = max(loading - (time.perf_counter() - start), 0.0)
loading, cold = loading - saved, cold - saved

prefill = median_seconds(lambda: generate(1), rounds=9)
tokens = generate(1 + TASK["steps"], **OPTIONS)
assert len(tokens) == 1 + TASK["steps"]
decoding = median_seconds(lambda: generate(len(tokens), **OPTIONS)) - prefill
print(json.dumps({"loading": loading, "cold": cold, "prefill": prefill, "decoding": decoding, "tokens": tokens}))
