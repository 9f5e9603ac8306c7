"""Hands a compiled model to lm-evaluation-harness, and scores it beside the dense one.

    pip install "lm-eval[hf]"
    python -m examples.lm_harness MODEL TASK... --options '{"selected": 1024}'

Only tasks that generate (`output_type: generate_until`) go through decode steps. The harness scores multiple choice by
log-likelihood in one prefill, which SFI leaves dense, so such a task is refused here.
"""

import argparse
import json
import sys

import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import make_table
from transformers import AutoModelForCausalLM, AutoTokenizer

import sfi_compile

parser = argparse.ArgumentParser(description="lm-evaluation-harness on a model, with SFI and without.")
parser.add_argument("model")
parser.add_argument("tasks", nargs="+", help="the harness's names for tasks or groups")
parser.add_argument("--options", type=json.loads, default={}, help="the backend's options, as JSON")
parser.add_argument("--include-path", help="a folder with tasks of your own")
parser.add_argument("--limit", type=int, help="examples a task")
parser.add_argument("--chat", action="store_true", help="apply the chat template")
arguments = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
compiled = torch.compile(model, backend="sfi", options=arguments.options)

manager = TaskManager(include_path=arguments.include_path)
for name, task in manager.load(arguments.tasks)["tasks"].items():
    if task.OUTPUT_TYPE != "generate_until":
        sys.exit(f"error: {name} is scored by {task.OUTPUT_TYPE}, where SFI does nothing. Use a generative variant.")


def evaluate(title: str, pretrained: torch.nn.Module) -> None:
    results = lm_eval.simple_evaluate(
        HFLM(pretrained=pretrained, tokenizer=tokenizer),
        tasks=arguments.tasks,
        task_manager=manager,
        limit=arguments.limit,
        apply_chat_template=arguments.chat,
    )
    print(f"{title}\n{make_table(results)}")


evaluate("Dense", model)
with sfi_compile.report() as report:
    evaluate("SFI", compiled)
print(report)
if report.kv_read_share >= 1:
    sys.exit("error: SFI skipped nothing, so its score is the dense one. Use longer tasks, or a lower 'selected'.")
