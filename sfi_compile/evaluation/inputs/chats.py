"""Chat prompts that need no download: a passage, and then a request. Half of the requests are not about the passage."""

import random
from typing import Any

from sfi_compile.evaluation.inputs import texts
from sfi_compile.evaluation.inputs.tasks import Corpus

REQUESTS = {
    "chat": (
        "Summarise the passage above.",
        "Why is the sky blue by day and red at sunset? Explain it to a beginner.",
        "Write five questions that test whether someone has understood this passage, with their answers.",
        "Plan three days in Lisbon for a family with two small children.",
        "What is the tone of this passage, and how does its author achieve it?",
        "Compare renting a home with buying one. What should I think about before I decide?",
        "Retell the passage in simple words, for a reader of twelve.",
        "Write a polite email that asks my landlord to repair the heating, which has been broken for a week.",
    ),
    "code": (
        "Write unit tests for one of the functions above. Reply with code only.",
        "Write a Python class for an LRU cache with a time to live. Reply with code only.",
        "Write an example program that shows how the code above is used. Reply with code only.",
        "Write a Python function that finds the shortest path in a weighted graph. Reply with code only.",
        "Add type annotations to one of the functions above. Reply with code only.",
        "Write a Python script that reads a CSV file of sales, and prints each month's total. Reply with code only.",
        "Translate one of the functions above into JavaScript. Reply with code only.",
        "Write a Python parser for arithmetic expressions with brackets. Reply with code only.",
    ),
}


def chat_prompts(task: str, path: str | None, tokenizer: Any, context: int) -> list[list[int]]:
    """A prompt of about `context` tokens for each of the task's requests, each with another passage of that file."""
    if not tokenizer.chat_template:
        raise ValueError("The built-in requests need a chat template, and the model has none. Use --prompts.")
    text = texts.read_text(path) if path else texts.python_source() if task == "code" else texts.python_reference()
    corpus, rng = Corpus.of(path or "The built-in text", text, tokenizer), random.Random(task)

    def encoded(content: str) -> list[int]:
        keywords = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": False}
        chat = tokenizer.apply_chat_template([{"role": "user", "content": content}], **keywords)
        return tokenizer(chat, add_special_tokens=False, verbose=False).input_ids

    passages = (corpus.stretch(max(context - len(encoded(each)), 1), rng) for each in REQUESTS[task])
    return [
        encoded(f"{tokenizer.decode(passage)}\n\n{each}")
        for passage, each in zip(passages, REQUESTS[task], strict=True)
    ]
