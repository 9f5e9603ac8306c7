"""Four ideas, each built on the loop and measured beside it: python ideas.py MODEL TEXT CONTEXT JSON"""
import inspect, json, statistics, sys, tempfile, traceback, importlib.util
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

from sfi_compile import Config
from sfi_compile.bench import loops
from sfi_compile.bench.exact import tasks
from sfi_compile.bench.exact.runs import Prompted
from sfi_compile.bench.models import ModelSource
from sfi_compile.bench.pacing import Pacer
from sfi_compile.bench.presets.fidelity import Judge, prompts_of, replies_of
from sfi_compile.bench.timing import kernel_seconds
from sfi_compile.decode import engine, loop as loop_module
from sfi_compile.decode.exact import drafter, lookup
from sfi_compile.decode.exact.rates import Rate
from sfi_compile.decode.forward import Forward
from sfi_compile.evaluation import texts
from sfi_compile.evaluation.results import setting_of
from sfi_compile.evaluation.tasks import Corpus, TaskWriter
from sfi_compile.instruments import Hooks, OwnLoop
from sfi_compile.kernels.attention import Attention, scale_for
from sfi_compile.kernels.step import Batch, Policy
from sfi_compile.kernels.view import KVView
from sfi_compile.models.tokenizers import load_tokenizer
from sfi_compile.runtime import drafts, ops
from sfi_compile.runtime.state import State

GPU = torch.cuda.is_available()
ROWS, NEW = 6, 256 if GPU else 24
CONFIG = Config() if GPU else Config(selected=40, recent=128)


def timed(own, new=NEW):
    engine._idle.clear()
    return Prompted(own, CONFIG).loops(new, None)["loop"]


def refresh_layer(own, number):
    """ASPIRE: one layer attends densely in each draft step, and its top-K serves all layers."""
    start = drafts.DraftState.__init__

    def init(self, config, shape, kernels):
        start(self, config, shape, kernels)
        classic = Config(preset="classic", guard=None, selected=config.selected, recent=config.recent)
        self.own = State(classic, shape, kernels, None, self._dense._counters)

    def open_(self, batch):
        self._open = self._dense if self.drafting is None else self.own
        self._open.open(batch)
        if self.drafting is not None:
            self.flags = (batch.lengths > 0).int()[:, None].repeat(1, self.shape.heads)
            self.none = torch.zeros_like(self.flags)

    def attend(self, layer, attention, old=drafts.DraftState.attend):
        if self.drafting is None:
            return old(self, layer, attention)
        own, refreshes = self.own, layer == number
        step = replace(own.layer_step(number), slow=self.flags if refreshes else self.none)
        own.kernels.prepare(attention, step)
        output = own.kernels.attend(attention, step, own.evidence[0] if refreshes else None)
        if refreshes:
            own.select(attention.view, step, own.evidence[0])
            starts = step.heads.recent_start[: len(self.flags)]
            starts.copy_((step.batch.lengths[:, None] - own.policy.recent).where(self.flags > 0, starts))
        return output

    with patch.multiple(drafts.DraftState, __init__=init, open=open_, attend=attend, close=lambda self: None):
        engine._idle.clear()
        result = fixed(own)
        return {**result, "loop": timed(own)}


def fixed(own):
    run = Prompted(own, CONFIG).with_fixed_drafts(NEW // 2)
    judged = sum(min(each + 1, 7) for each in run.accepted)
    return {"token_acceptance": sum(run.accepted) / judged, "draft_milliseconds": statistics.median(run.seconds["draft"]) * 1000}


class Recycling(lookup.LookUp):
    """RACER, as a chain: where no run matches, follow what the dense logits last favoured after each token."""

    def __init__(self, prompts):
        super().__init__(prompts)
        self.after = [dict(zip(each[:-1].tolist(), each[1:].tolist())) for each in prompts]
        self.rate, self.guesses = Rate(0.2), {}

    def propose(self, row):
        own = super().propose(row)
        if own.tokens:
            return own
        token, tokens = ord(self._texts[row][-1]), []
        while token in self.after[row] and len(tokens) < 7:
            tokens.append(token := self.after[row][token])
        self.guesses[row] = tokens[:1]
        return lookup.Proposal(tokens, self.rate.value ** np.arange(1, 64) * (np.arange(63) < len(tokens)))

    def extend(self, row, new_tokens):
        if guess := self.guesses.pop(row, None):
            self.rate.fade(1)
            self.rate.note(guess == new_tokens[:1], guess != new_tokens[:1])
            HITS.append(guess == new_tokens[:1])
        if len(new_tokens) == 1:
            self.after[row].setdefault(ord(self._texts[row][-1]), new_tokens[0])
        super().extend(row, new_tokens)


HITS = []


def earlier_logits(own):
    queue, count = drafter.Drafter.queue, drafter.Drafter.count

    def queue_(self, plan):
        outcome = queue(self, plan)
        self.seen = torch.stack([self.parts._window[:, : plan.width], outcome.logits.argmax(2)], 2)
        return outcome

    def count_(self, plan, *others):
        for after, pairs, drafted in zip(self._lookup.after, self.seen.tolist(), plan.counts) if plan else ():
            after.update(pairs[: drafted + 1])
        count(self, plan, *others)

    HITS.clear()
    with patch.object(drafter, "LookUp", Recycling), patch.multiple(drafter.Drafter, queue=queue_, count=count_):
        return {"loop": timed(own), "first_token_hits": statistics.fmean(HITS)}


def mixed_pass(own, width=10):
    """ASPIRE: one row verifies while the others draft, in one pass whose tokens are packed without padding."""
    result, device, plan = {}, own.decoder.device, drafter.Drafter.plan

    def measure(self):
        if result or max(self.transcript.left) > NEW - 2:
            return plan(self)
        parts, layers, policy = self.parts, self.parts.layers, self._policies["draft"]
        (state,), batch = layers.selecting, parts._batch
        lengths, is_first = batch.lengths.clone(), torch.arange(ROWS, device=device) == 0
        drafting = batch._replace(lengths=lengths * ~is_first, is_new=parts._none_is_new)
        queries = torch.full_like(lengths, width)
        verifying = Batch(batch.slots[:1], lengths[:1] + width - 1, None, batch.is_new[:1], queries[:1])

        class Server:
            def __init__(self):
                self.device, self.handle = device, ops.new_handle(self)

            def open(self, *unused):
                state._sampled.policy = policy
                state._sampled.open(drafting), state._dense.open(verifying)

            def close(self):
                state._sampled.close()

            def attend(self, layer, query, keys, values, scale, *terms):
                view, scale = layers._views[layer], scale_for(query, scale)
                output = query.new_empty(len(query), 1, *query.shape[1::2]).transpose(1, 2)
                state._sampled.attend(layer, Attention(query[:ROWS], view, scale, KVView(keys[:ROWS], values[:ROWS]), output=output[:ROWS]))
                q, k, v, o = (each[ROWS:].transpose(0, 2) for each in (query, keys, values, output))
                attention, step = Attention(q, view, scale, KVView(k, v), upcoming=terms[-1], output=o), state._dense.layer_step(layer)
                state._dense.kernels.prepare(attention, step)
                if (verified := state._dense.kernels.verify(attention, step)) is not o:
                    o.copy_(verified)
                return output

        extras = object.__new__(type(parts.extras))
        vars(extras).update(vars(parts.extras), offsets=parts.extras.offsets.new_zeros(3, ROWS + width, 1))
        mixed = Forward(own.decoder, Server(), extras, "auto")
        window = own.ids[:, -width:].to(device).contiguous()
        tokens = torch.cat([window[:, :1], window[:1].T])
        packed = batch._replace(lengths=torch.cat([lengths, lengths[0] + torch.arange(width, device=device).int()]))

        def draft(rows=batch._replace(lengths=lengths, is_new=parts._none_is_new)):
            with layers.drafting(policy):
                return self._forward(tokens[:ROWS].clone(), rows)

        whole = batch._replace(lengths=lengths + width - 1, queries=queries)
        works = {"draft": draft, "verify": lambda: self._forward(window, whole), "mixed": lambda: mixed(tokens, packed)}
        logits = {name: work().float() for name, work in works.items()}
        apart = torch.cat([logits["draft"][1:, 0], logits["verify"][0]])
        result["logit_error"] = float((logits["mixed"][1:, 0] - apart).norm() / apart.norm())
        times = {name: kernel_seconds(work, device) * 1000 for name, work in works.items()}
        result.update(width=width, milliseconds=times, together_milliseconds=(width - 1) * times["draft"] + times["verify"])
        result["staggered_milliseconds"] = ROWS * times["mixed"] + (width - ROWS) * times["draft"]
        return plan(self)

    engine._idle.clear()
    with patch.object(drafter.Drafter, "plan", measure):
        Prompted(own, CONFIG).with_fixed_drafts(NEW, 4, 3)
    engine._idle.clear()
    return result


def capped_kernel():
    """No chance exceeds `FACTOR` times its weight, so a head whose far share is small draws fewer."""
    from sfi_compile.kernels.attention import sampled
    from sfi_compile.kernels.draw import kernel

    def changed(module, name, *pairs):
        source = inspect.getsource(module)
        for old, new in pairs:
            assert old in source, old
            source = source.replace(old, new, 1)
        open(path := f"{tempfile.mkdtemp()}/{name}.py", "w").write(source)
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
        return sys.modules[name]

    changed(
        kernel, "capped_draw",
        ("weights: tl.tensor, heads", "weights: tl.tensor, most: tl.tensor, heads"),
        ("(factor * _CERTAIN)", "(tl.minimum(factor, most) * _CERTAIN)"),
        ("_LOWEST_LOGIT, is_spare)\n", "_LOWEST_LOGIT, is_spare)\n    return (tl.sum(by_piece, 0) + stratum.start) // _CERTAIN\n"),
    )
    return changed(
        sampled, "capped_sampled",
        ("sfi_compile.kernels.draw.kernel", "capped_draw"),
        ("draw_stratum(stratum, (", "drawn = draw_stratum(stratum, ("),
        ("bitcast=True), heads", "bitcast=True), plan.most, heads"),
        ("plan.BLOCK_N, stratum.draws", "plan.BLOCK_N, tl.minimum(tl.maximum(drawn, 1), stratum.draws)"),
        ("    exact_programs: int\n", "    exact_programs: int\n    most: float\n"),
        ("policy.selected, exact\n", "policy.selected, exact, FACTOR\n"),
    )


def adaptive_budget(own, source, prose, code, context):
    from sfi_compile.kernels.attention import kernel

    writer = TaskWriter(load_tokenizer(source.name), context, NEW)
    corpora = Corpus("text", writer.encode(prose)), Corpus("code", writer.encode(code))
    wanted = [(["prose", "code", "quote", "table"], 0), (["prose", "table"], 1)]
    cases = [(document, trial) for names, seed in wanted for document in writer.write(names, *corpora, seed) for trial in document.trials]
    own.prefill(prompts_of(cases), 300)
    judge, text, capped, rows = Judge(own, cases, Config(max_interval=1)), replies_of(cases, 300).to(own.decoder.device), capped_kernel(), []
    settings = [(n, None) for n in (1536, 2048, 3072, 4608)] + [(n, m) for n in (3072, 4608) for m in (500.0, 1500.0, 4000.0)]
    for selected, capped.FACTOR in settings if GPU else [(40, None)]:
        with patch.object(kernel, "attend_sampled", capped.attend_sampled if capped.FACTOR else kernel.attend_sampled):
            engine._idle.clear()
            config = Config(selected=selected)
            kl = [(each["task"], each["kl"]) for each in judge.score(own, config)]
            time = loops.time_own_loop(own, text, config, Pacer(NEW // 3, text.device)).milliseconds
        rows.append({"selected": selected, "most_factor": capped.FACTOR, "milliseconds": time, "kl": kl})
    engine._idle.clear()
    return rows


@torch.no_grad()
def main(name, text, context, path):
    device, dtype, context = torch.device("cuda" if GPU else "cpu"), torch.bfloat16 if GPU else torch.float32, int(context)
    source, prose, code = ModelSource.of(name, None), texts.read_text(text), texts.python_source()
    own = OwnLoop(source.load(device, dtype), ROWS)
    results = {"version": 1, **setting_of(device, dtype), "model": name, "batch": ROWS, "context": context, "new_tokens": NEW}

    def record(key, work):
        try:
            results[key] = work()
            print(key, json.dumps(results[key]), flush=True)
        except Exception:
            traceback.print_exc()
        json.dump(results, open(path, "w"), indent=1)

    def prefill(length):
        (prompt,) = tasks.write_prompts(source, ["prose"], prose, code, length, NEW, 1, ROWS)
        own.prefill([torch.tensor(row) for row in prompt.rows], NEW + 64)
        return min(Prompted(own, CONFIG).dense_steps().values())

    record("tuned_dense_milliseconds", lambda: prefill(context))
    record("as_it_is", lambda: {**fixed(own), "loop": timed(own)})
    record("earlier_logits", lambda: earlier_logits(own))
    record("refresh_layer", lambda: refresh_layer(own, len(own.decoder.anatomy.sites) // 2 + GPU))
    record("mixed_pass", lambda: mixed_pass(own))
    record("adaptive_budget", lambda: adaptive_budget(own, source, prose, code, context))
    own = OwnLoop(own.decoder.model, ROWS)
    record("short", lambda: {"context": (short := min(2048, context)), "tuned_dense_milliseconds": prefill(short), "as_it_is": timed(own), "earlier_logits": earlier_logits(own)})


if __name__ == "__main__":
    main(*sys.argv[1:])
