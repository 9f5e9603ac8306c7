"""Programs that follow the released docs. They use only what docs/reference.md lists.

The code of commit f48bb0a wrote fixtures/model and fixtures/logits.safetensors. Run as a script with the package of
commit 566bccf on PYTHONPATH, this file wrote fixtures/options.safetensors. Never write them with a later one.
"""

from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import sfi_compile

FIXTURES = Path(__file__).parent / "fixtures"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROSE = "The otter swam; the heron stood. Why wait?\nNobody knew, so both left! "
STEPS = 24


def newest_first(step):
    assert step.logits.shape[:2] == step.slow.shape and step.candidates.dtype == torch.bool
    return torch.arange(step.key_norms.shape[2], device=step.slow.device) + 0 * step.key_norms


SMALL = {"preset": "paper", "sink": 2, "recent": 6, "selected": 12, "compiler": "eager"}
CHANGES = {
    "none": {},
    "sink": {"sink": 7},
    "recent": {"recent": 11},
    "selected": {"selected": 30},
    "max_interval": {"max_interval": 3},
    "dense": {"max_interval": 1},
    "min_interval": {"min_interval": 30},
    "sentence_start": {"trigger": "sentence_start"},
    "PaperSelector": {"selector": sfi_compile.PaperSelector(alpha=1, lambda_clip=1, alpha_soft=0, alpha_cross=2)},
    "own selector": {"selector": newest_first},
    "boundary_ids": {"boundary_ids": list(range(0, 96, 2))},
    "layout": {"layout": "indexed"},
    "dense_layers": {"dense_layers": [0]},
}


def load_model():
    return transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "model").to(DEVICE)


def prompts(length):
    """Two rows of one token a character, and their mask: the second row is padded on the left."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / "model")
    ids = torch.tensor([tokenizer.encode((PROSE * 40)[start : start + length]) for start in (0, 17)], device=DEVICE)
    return ids, (torch.arange(length) >= torch.tensor([[0], [5]])).long().to(DEVICE)


def forced_logits(model, options):
    """Through the one-liner, on a text that outgrows the paper's budget."""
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


if __name__ == "__main__":
    runs = {name: greedy_logits(load_model(), SMALL | change, 80) for name, change in CHANGES.items()}
    tensors = {f"option/{name}/{part}": tensor for name, run in runs.items() for part, tensor in run.items()}
    save_file(tensors, FIXTURES / "options.safetensors")
