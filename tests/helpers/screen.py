"""Runs `sfi_compile.generate` on every type of language model that transformers has.

`python tests/helpers/screen.py` writes docs/results/screen.json, whose counts docs/support.md quotes.
"""

import json
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
import transformers
from drafting import with_foresight
from kernel_rig import DEVICE
from shrinking import CAUSAL, TEXT_IDS, WITH_IMAGES, NotBuilt, tiny

import sfi_compile
from sfi_compile.checks import first_line
from sfi_compile.models.refusals import Unsupported

DOCS = Path(__file__).parents[2] / "docs"
RESULTS = DOCS / "results" / "screen.json"
NAMES = sorted({*CAUSAL, *WITH_IMAGES})
RUNS, DIFFERS, REFUSED, FAILS, OTHER, NOT_BUILT = (
    "runs",
    "differs",
    "refused",
    "fails",
    "no causal decoder",
    "not built",
)
_PROMPT, _PADDING, _CHUNK, _NEW = 45, 7, 20, 8
_FULL = {"max_new_tokens": _NEW, "return_dict_in_generate": True, "output_logits": True, "do_sample": False}


def screen(name):
    """The outcome, and a word on it."""
    torch.compiler.reset()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        try:
            model = tiny(name)
            if model.config.is_encoder_decoder:
                return OTHER, "encoder-decoder"
            ids = torch.randint(TEXT_IDS.start, TEXT_IDS.stop, (2, _PROMPT)).to(DEVICE)
            mask = torch.ones_like(ids)
            ids[1, :_PADDING] = mask[1, :_PADDING] = 0
            theirs = torch.stack(model.generate(ids, attention_mask=mask, **_FULL).logits, 1)
            if not theirs.isfinite().all() or not theirs.std() > 0:
                raise NotBuilt("its logits are degenerate")
            if not _is_causal(model, ids[:1]):
                return OTHER, "a token sees later ones"
        except Exception as error:
            return NOT_BUILT, type(error).__name__
        try:
            with sfi_compile.report() as report:
                output = sfi_compile.generate(
                    model, ids, mask, options={"compiler": "eager"}, prefill_chunk_size=_CHUNK, **_FULL
                )
            with with_foresight(output.sequences[:, _PROMPT:]):
                exact = sfi_compile.generate(model, ids, mask, options={"compiler": "eager"}, exact=True, **_FULL)
        except Unsupported as refusal:
            return REFUSED, refusal.reason.partition(" (")[0]
        except Exception as error:
            return FAILS, f"{type(error).__name__}: {first_line(error)[:100]}"
    # Where transformers' padded batch is not its own rows alone, either is right.
    if not _is_close(ours := torch.stack(output.logits, 1), theirs) and not _is_close(ours, _alone(model, ids, mask)):
        return DIFFERS, str(((ours - theirs).abs().amax(2) / theirs.std()).tolist())
    if not _is_close(torch.stack(exact.logits, 1), ours):
        return DIFFERS, "in exact mode"
    if report.rewritten and report.steps != _NEW - 1:
        return FAILS, "SFI did not run in every step"
    return RUNS, "" if report.rewritten else "dense: " + "; ".join(sorted(set(report.skipped.values())))


def _alone(model, ids, mask):
    rows = [row[flags.bool()][None] for row, flags in zip(ids, mask, strict=True)]
    return torch.cat([torch.stack(model.generate(row, **_FULL).logits, 1) for row in rows])


def _is_causal(model, ids):
    changed = torch.cat([ids[:, :-3], ids[:, :3]], 1)
    before, after = (model(input_ids=each, use_cache=False).logits[:, -_PROMPT:-3] for each in (ids, changed))
    return _is_close(before, after)


def _is_close(ours, theirs):
    return ours.shape == theirs.shape and (ours - theirs).abs().max() <= 1e-3 * theirs.std()


def _quieten():
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)


if __name__ == "__main__":
    with ProcessPoolExecutor(2, get_context("spawn"), _quieten) as pool:
        results = {
            "transformers": transformers.__version__,
            "types": dict(zip(NAMES, pool.map(screen, NAMES), strict=True)),
        }
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in results["types"].items())
    RESULTS.write_text(f'{{"transformers": "{transformers.__version__}", "types": {{\n{lines}\n}}}}\n')
