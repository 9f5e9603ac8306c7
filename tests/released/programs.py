"""Programs written against the release at commit f48bb0a. They use only what docs/reference.md lists.

Run as a script with that commit's package on PYTHONPATH, this file wrote fixtures/. Never write them with a later one.
"""

import contextlib
import json
import os
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import sfi_compile
from sfi_compile.cli import main

FIXTURES = Path(__file__).parent / "fixtures"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROSE = "The otter swam; the heron stood. Why wait?\nNobody knew, so both left! "
STEPS = 24


def newest_first(step):
    assert step.logits.shape[:2] == step.slow.shape and step.candidates.dtype == torch.bool
    return torch.arange(step.key_norms.shape[2], device=step.slow.device) + 0 * step.key_norms


SMALL = {"sink": 2, "recent": 6, "selected": 12, "drift_limit": 0.35, "selector": "lookahead"}
CHANGES = {
    "none": {},
    "sink": {"sink": 7},
    "recent": {"recent": 11},
    "selected": {"selected": 30},
    "max_interval": {"max_interval": 3},
    "dense": {"max_interval": 1},
    "min_interval": {"min_interval": 30, "guard": None, "trigger": "boundary"},
    "boundary trigger": {"trigger": "boundary", "guard": None},
    "interval trigger": {"trigger": "interval", "guard": None},
    "no guard": {"guard": None},
    "far guard": {"guard": 0.3},
    "drift_limit": {"drift_limit": 0.05},
    "paper selector": {"selector": "paper"},
    "LookaheadSelector": {"selector": sfi_compile.LookaheadSelector(penalty=0.5, decay=0.01, recency=1.0)},
    "PaperSelector": {"selector": sfi_compile.PaperSelector(alpha=1, lambda_clip=1, alpha_soft=0, alpha_cross=2)},
    "own selector": {"selector": newest_first},
    "boundary_ids": {"boundary_ids": list(range(0, 96, 2)), "guard": None},
    "layout": {"layout": "packed"},
    "dense_layers": {"dense_layers": [0]},
}
# That release's default is now called "classic".
PRESETS = {"default": {"preset": "classic"}, "paper": {"preset": "paper"}}

_QUICK = "--device cpu --dtype float32 --compiler eager --selected 12 --recent 6"
COMMANDS = {
    "bench": f"bench model --batch 2 --context 512 --steps 4 --new-tokens 8 --slow-share 0.2 {_QUICK}",
    "acceptance": f"bench model --only exact --context 200 --new-tokens 16 --samples 1 --also 30,10 {_QUICK}",
    "projection": "bench smollm2-135m --only exact --layers 1 --sizes 1x200 --new-tokens 16 "
    f"--acceptance acceptance.json {_QUICK}",
    "eval": "eval model --tasks prose,one-needle,reasoning --context 400 --steps 8 --reasoning-tokens 8 --samples 2 "
    f"--seed 3 --also 20,8 {_QUICK}",
}


def load_model():
    return transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "model").to(DEVICE)


def prompts(length):
    """Two rows of one token a character, and their mask: the second row is padded on the left."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / "model")
    ids = torch.tensor([tokenizer.encode((PROSE * 40)[start : start + length]) for start in (0, 17)], device=DEVICE)
    return ids, (torch.arange(length) >= torch.tensor([[0], [5]])).long().to(DEVICE)


def forced_logits(model, options):
    """Through the one-liner, on a text that outgrows the default budget."""
    (ids, mask), length = prompts(2600 + STEPS), 2600

    def force(fed, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, ids[:, fed.shape[1], None], 0)

    with sfi_compile.report() as report:
        output = torch.compile(model, backend="sfi", options=options).generate(
            ids[:, :length],
            attention_mask=mask[:, :length],
            logits_processor=[force],
            max_new_tokens=STEPS,
            return_dict_in_generate=True,
            output_logits=True,
        )
    return _results(output.logits, report)


def greedy_logits(model, options, length):
    with sfi_compile.report() as report:
        output = sfi_compile.generate(
            model, *prompts(length), STEPS, options, return_dict_in_generate=True, output_logits=True
        )
    return _results(output.logits, report)


def _results(logits, report):
    counts = (report.rewritten, report.steps, report.slow_share, report.kv_read_share)
    return {"logits": torch.stack(logits[-1::-4]).cpu(), "report": torch.tensor(counts)}


def run_command(name, folder):
    """From fixtures/, so that the JSON names no other folder."""
    output = Path(folder) / f"{name}.json"
    plots = ["--plots", str(folder)] if name == "eval" else ["--plot", str(Path(folder) / "plot.png")]
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(FIXTURES)
        assert main([*COMMANDS[name].split(), "--json", str(output), *plots]) == 0
    return json.loads(output.read_text())


def write_fixtures():
    from decoding import save_checkpoint

    torch.manual_seed(0)
    save_checkpoint(FIXTURES / "model", positions=4096, hidden_size=32, intermediate_size=32, head_dim=16)
    model, runs = load_model(), {}
    for name, options in PRESETS.items():
        runs[f"one-liner/{name}"] = forced_logits(model, options)
        runs[f"generate/{name}"] = greedy_logits(model, options, 2600)
    runs |= {f"option/{name}": greedy_logits(model, SMALL | change, 80) for name, change in CHANGES.items()}
    tensors = {f"{name}/{part}": tensor for name, run in runs.items() for part, tensor in run.items()}
    save_file(tensors, FIXTURES / "logits.safetensors")
    for name in COMMANDS:
        run_command(name, FIXTURES)
    for plot in FIXTURES.glob("*.png"):
        plot.unlink()


if __name__ == "__main__":
    write_fixtures()
