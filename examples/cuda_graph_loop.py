"""Your own decode loop, with the model and the choice of token in one CUDA graph."""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import sfi_compile

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 64

if not torch.cuda.is_available():
    sys.exit("This example needs a CUDA device.")
torch.set_grad_enabled(False)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).cuda()
compiled = torch.compile(model, backend="sfi", options={"selected": 512})  # the default would read all of this text

prompt = tokenizer(topics["assignment"] + topics["with"], return_tensors="pt").input_ids.cuda()
cache = StaticCache(config=model.config, max_cache_len=prompt.shape[1] + NEW_TOKENS)
token = model(prompt, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
generated = [token.clone()]


def step() -> None:
    token.copy_(compiled(token, past_key_values=cache).logits.argmax(-1))


with sfi_compile.report() as report:
    # One ordinary step compiles the model and allocates this cache's SFI state, which a capture cannot do.
    step()
    generated.append(token.clone())

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    # Every step is the same graph: the kernels branch on the device.
    while len(generated) < NEW_TOKENS:
        graph.replay()
        generated.append(token.clone())

print(tokenizer.decode(torch.cat(generated, 1)[0]))
print(report)
