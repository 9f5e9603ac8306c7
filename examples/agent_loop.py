"""An agent loop: the model stops where it calls a tool, and each turn feeds only the tool's result."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sfi_compile

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STOCK = {"apples": 12, "pears": 7, "plums": 30, "lemons": 4}
PROMPT = """Question: How many apples are in stock?
Action: count(apples)
Result: 12
Answer: There are 12 apples.

Question: How many pears are in stock?
Action: count(pears)
Result: 7
Answer: There are 7 pears.

Question: How many plums are in stock?
Action:"""

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(device)
settings = {"max_new_tokens": 16, "stop_strings": [")", "."], "tokenizer": tokenizer, "return_dict_in_generate": True}

text, cache = PROMPT, None
for _ in range(4):
    inputs = tokenizer(text, return_tensors="pt")
    output = sfi_compile.generate(model, **inputs, cache=cache, **settings)
    said, cache = tokenizer.decode(output.sequences[0, inputs["input_ids"].shape[1] :]), output.cache
    print(f"{said.strip()} ({output.reused_tokens[0]} tokens reused)")
    if "count(" not in said:
        break
    item = said.partition("count(")[2].partition(")")[0]
    text += f"{said}\nResult: {STOCK.get(item, 0)}\nAnswer:"
