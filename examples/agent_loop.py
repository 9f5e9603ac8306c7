"""An agent that answers from Python's language reference, which it reads through a tool.

    python -m examples.agent_loop [QUESTION...]

One cache serves the whole conversation, so a turn feeds only what is new. The tool's results make the context long.
"""

import argparse
import json
import re
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import sfi_compile

QUESTIONS = ["Look up the topic 'with'. What is that statement for?", "Look up the topic 'assert'. What does it raise?"]
TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
MOST_TURNS = 4  # for one question

parser = argparse.ArgumentParser(description="An agent that reads Python's language reference.")
parser.add_argument("questions", nargs="*", default=QUESTIONS)
parser.add_argument("--model", default="ibm-granite/granite-4.0-350m", help="one that writes JSON in <tool_call> tags")
parser.add_argument("--max-new-tokens", type=int, default=96, help="in a turn")
arguments = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
settings = {"max_new_tokens": arguments.max_new_tokens, "do_sample": False, "return_dict_in_generate": True}
settings["options"] = {"selected": 128}  # the default would read all of this conversation


def look_up(topic: str) -> str:
    """Read a topic of Python's language reference.

    Args:
        topic: Its name, such as "while" or "import".
    """
    return topics.get(topic, f"There is no such topic. These exist: {', '.join(topics)}.")


def result_of(call: str) -> str:
    """The model is told of its mistakes, so that it can try again."""
    try:
        request = json.loads(call)
        return {"look_up": look_up}[request["name"]](**request["arguments"])
    except (ValueError, KeyError, TypeError) as error:
        return f"That call is not valid: {error!r}"


messages, cache = [{"role": "system", "content": "Look each topic up, then answer in one sentence."}], None
with sfi_compile.report() as report:
    for question in arguments.questions:
        print(f"\n> {question}")
        messages.append({"role": "user", "content": question})
        for _ in range(MOST_TURNS):
            inputs = tokenizer.apply_chat_template(
                messages, tools=[look_up], add_generation_prompt=True, return_tensors="pt"
            )
            streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
            output = sfi_compile.generate(model, **inputs, cache=cache, streamer=streamer, **settings)
            cache, length = output.cache, inputs["input_ids"].shape[1]
            print(f"({output.reused_tokens[0]} of {length} tokens reused)")

            said = tokenizer.decode(output.sequences[0, length:], skip_special_tokens=True)
            messages.append({"role": "assistant", "content": said})
            if not (calls := TOOL_CALL.findall(said)):
                break
            messages += [{"role": "tool", "content": result_of(call)} for call in calls]
print(report)
