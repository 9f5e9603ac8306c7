"""SFI on a transformers model, in one line."""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sfi_compile

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(device)

# The default budget is for longer texts. It would read all of this one.
model = torch.compile(model, backend="sfi", options={"selected": 512})

question = f"{topics['assignment']}{topics['with']}\nWhat is the with statement for?"
turn = [{"role": "user", "content": question}]
inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt").to(device)
with sfi_compile.report() as report:
    output = model.generate(**inputs, max_new_tokens=48, do_sample=False)

print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
print(report)
