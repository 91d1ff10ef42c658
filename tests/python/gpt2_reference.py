"""Has transformers save a GPT-2 with random weights, and what greedy decoding of it gives.

Into the folder that is its argument go `prefixed`, as `save_pretrained` writes it; `bare`, with the
names of OpenAI's checkpoints; and `expected.safetensors`. It runs on the CPU, which has no TF32.
"""

import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, GPT2LMHeadModel

folder = Path(sys.argv[1])
torch.set_grad_enabled(False)
# No size divides a block's threads or is a multiple of them. The keys and values of 43 tokens fill
# a page of 2 MiB, so 64 steps map two more.
config = GPT2Config(
    n_layer=16, n_embd=384, n_head=4, n_inner=1100, n_positions=1100, vocab_size=5003, bos_token_id=0, eos_token_id=0
)
model = GPT2LMHeadModel(config).eval()
torch.manual_seed(1)
for name, parameter in model.named_parameters():
    is_gain = ".ln_" in name and name.endswith("weight")
    parameter.normal_(mean=float(is_gain), std=0.2 if is_gain else 0.3 if "wpe" in name else 0.06)
model.save_pretrained(folder / "prefixed")

(folder / "bare").mkdir()
shutil.copy(folder / "prefixed/config.json", folder / "bare")
bare = {name.removeprefix("transformer."): it for name, it in load_file(folder / "prefixed/model.safetensors").items()}
save_file(bare | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}, folder / "bare/model.safetensors")

expected = {}
# The last has more tokens than a block has threads, and ends at the model's last position.
for case, length, count in [("usual", 37, 65), ("short", 1, 4), ("long", 1098, 3)]:
    prompt = torch.randint(config.vocab_size, (1, length))
    tokens, cache, rows = prompt, None, []
    for _ in range(count):
        output = model(tokens, past_key_values=cache, use_cache=True)
        rows.append(output.logits[0, -1])
        tokens, cache = rows[-1].argmax().view(1, 1), output.past_key_values
    logits = torch.stack(rows)
    best = logits.topk(2).values
    margin, distinct = float((best[:, 0] - best[:, 1]).min()), len(logits.argmax(1).unique())
    print(f"{case}: {distinct} tokens of {count} differ, and the closest choice is by {margin:.4f}")
    assert distinct > count // 4, "it repeats itself, so a stale token would go unnoticed"
    assert margin > 1e-4, "rounding could decide a step; choose another seed"
    expected |= {f"{case}.prompt": prompt[0], f"{case}.logits": logits, f"{case}.tokens": logits.argmax(1)}
save_file(expected, folder / "expected.safetensors")
