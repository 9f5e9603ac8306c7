"""Prefills a document once, keeps its cache in a file, and answers a batch of questions from it."""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sfi_compile

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the with statement for?", "Which method is invoked when the suite ends?"]

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(device)
settings = {"return_dict_in_generate": True, "options": {"selected": 128}}  # the default would read all of this text

document = [{"role": "system", "content": topics["with"]}]
inputs = tokenizer.apply_chat_template(document, return_tensors="pt")
with tempfile.TemporaryDirectory() as folder:
    prefilled = sfi_compile.generate(model, **inputs, max_new_tokens=0, **settings)
    sfi_compile.save_cache(model, prefilled.cache, path := Path(folder, "document.safetensors"))
    cache = sfi_compile.load_cache(model, path)  # as a later process would

chats = [[*document, {"role": "user", "content": question}] for question in QUESTIONS]
inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
output = sfi_compile.generate(model, **inputs, max_new_tokens=24, cache=cache, **settings)

answers = tokenizer.batch_decode(output.sequences[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
for question, answer, reused in zip(QUESTIONS, answers, output.reused_tokens, strict=True):
    print(f"{question} ({reused} tokens reused)\n{answer}\n")
