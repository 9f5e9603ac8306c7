"""One call of `generate`, once its arguments are checked: prefill, then the loop."""

import warnings
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sfi_compile.checks import SFIWarning
from sfi_compile.decode.engine.drivers import driver_for
from sfi_compile.decode.engine.kinds import sketched_stores
from sfi_compile.decode.engine.loop import Hooks, Loop
from sfi_compile.decode.engine.sampling import NoChances
from sfi_compile.decode.engine.transcript import Column
from sfi_compile.decode.kv_cache.balances import forget_balances
from sfi_compile.decode.kv_cache.origin import Origin
from sfi_compile.decode.prefill.coding import coding_for, why_no_codes
from sfi_compile.decode.prefill.feed import Prefill
from sfi_compile.decode.prefill.prefix_sharing import Sharing
from sfi_compile.decode.prompts import Prompt
from sfi_compile.decode.request import Request
from sfi_compile.decode.settings import Settings
from sfi_compile.models.features.media import has_placeholders
from sfi_compile.models.hf_generate.generation import penalised_ids
from sfi_compile.models.makeup import Makeup


class Call:
    def __init__(self, request: Request, streamer: Any, is_cache_kept: bool) -> None:
        self._request, self._streamer = request, streamer
        self._is_cache_kept = is_cache_kept
        self.columns: list[Column] = []
        self.reused: list[int] = []  # by row of the result

    def run(self, prompts: list[Prompt], ids: Tensor, mask: Tensor, media: Mapping[str, Any]) -> None:
        """Prefills, then decodes. The arguments have a row for each prompt, however many sequences it is to give."""
        decoder, cache, monitor = self._request.decoder, self._request.cache, self._request.monitor
        settings, rotary, copies = self._request.settings, decoder.rotary, self._request.settings.copies
        rotary.longest = longest = max(int(prompt.positions[-1]) + 1 for prompt in prompts)
        limits = settings.limits(len(prompts) * copies)
        has_media = media or cache.has_media
        if has_media and (most := rotary.tokens_before_turn(longest)) and most < max(limits):
            problem = "the rotary embedding changes its frequencies, and images or the like cannot be fed again"
            raise ValueError(f"After {most} new tokens {problem}. Lower max_new_tokens.")
        origin = self._checked_origin([] if media else prompts) if self._is_cache_kept else None
        logits = self._prefill(prompts, limits, ids, mask, media)
        prompts = [prompt for prompt in prompts for _ in range(copies)]
        penalised = penalised_ids(ids, mask).repeat_interleave(copies, 0)
        # LongRoPE ends a leg where its frequencies change.
        while logits is not None and any(limits):
            most = rotary.tokens_before_turn(rotary.longest) or settings.max_new_tokens
            leg = replace(settings, made=len(self.columns), row_limits=tuple(min(limit, most) for limit in limits))
            prompts, have_ended = self._decode(prompts, leg, penalised, logits)
            limits = [
                0 if has_ended else max(limit - most, 0) for limit, has_ended in zip(limits, have_ended, strict=True)
            ]
            if not any(limits) or monitor.is_over():
                break
            rotary.longest = longest + len(self.columns)
            penalised = torch.cat([penalised, torch.stack([each.tokens for each in self.columns[leg.made :]], 1)], 1)
            with monitor.prefilling():
                needs = [len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True)]
                logits = self._sharing.feed(prompts, self._sharing.matches(prompts, True), needs, True)
        if origin is not None:
            cache.origin = origin.after_running(decoder)

    def _checked_origin(self, prompts: list[Prompt]) -> Origin:
        """The model's origin. A cache that cannot serve the call is emptied, so `prompts` must not need its images."""
        decoder, cache, coding = self._request.decoder, self._request.cache, self._request.cache.coding
        settings = self._request.settings
        reason = coding and why_no_codes(self._request.config, settings.exact, settings.drafts)
        if cache.origin == (origin := Origin.of(Makeup(decoder))) and not reason:
            return origin
        if cache.has_media and any(has_placeholders(decoder, each.ids) for each in prompts):
            problem = (
                f"The cache is a low-bit one, and {reason}"
                if reason
                else "The model has changed since it filled the cache"
            )
            raise ValueError(f"{problem}. Pass the images or the like again.")
        if cache.origin not in (None, origin):
            forget_balances(decoder)
        cache.restart(decoder, origin, None if reason else coding_for(decoder, cache.dtype) if cache.origin else coding)
        return origin

    def _prefill(
        self, prompts: list[Prompt], limits: list[int], ids: Tensor, mask: Tensor, media: Mapping[str, Any]
    ) -> Tensor | None:
        """Feeds each prompt once, then splits and sketches its row. Returns the logits, unless it is cancelled."""
        request, needs_logits = self._request, any(limits)
        cache, monitor, copies = request.cache, request.monitor, request.settings.copies
        chunk, exact = request.settings.prefill_chunk_size, request.settings.exact
        prefill = Prefill(request.decoder, cache, monitor, chunk, request.config, exact)
        self._is_cache_kept &= request.decoder.spec.resumes
        sharing = Sharing(request.decoder, cache, prefill, exact=exact, is_kept=self._is_cache_kept)
        self._sharing = sharing
        needs = [len(prompts[row // copies]) + limit for row, limit in enumerate(limits)]
        first_needs = needs if copies == 1 else [len(prompt) for prompt in prompts]
        matches = [] if media else sharing.matches(prompts, needs_logits)
        if not media:
            sharing.check(prompts, matches)
        self.reused = [matches[row // copies].reused if matches else 0 for row in range(len(limits))]
        if self._streamer is not None:
            self._streamer.put(ids.repeat_interleave(copies, 0))
        with monitor.prefilling():
            if media:
                cache.arrange([(0, 0)] * len(prompts), first_needs)
                logits: Tensor | None = prefill.feed_with_media(prompts, ids, mask, media)
            else:
                logits = sharing.feed(prompts, matches, first_needs, needs_logits)
        if monitor.has_cut_short:
            return None
        kept = [(row // copies, len(prompts[row // copies])) for row in range(len(limits))]
        if copies > 1:
            cache.arrange(kept, needs)
        if self._is_cache_kept:
            cache.take_checkpoints(kept)
        cache.sketch(request.decoder, sketched_stores(request))
        return None if logits is None else logits.repeat_interleave(copies, 0)

    def _decode(
        self, prompts: list[Prompt], settings: Settings, penalised: Tensor, first_logits: Tensor
    ) -> tuple[list[Prompt], list[bool]]:
        """Runs one leg. Returns the prompts with their new tokens, and whether a token or a criterion ended each."""
        decoder, cache = self._request.decoder, self._request.cache
        room = decoder.room_after(max(map(len, prompts)))
        # Such a streamer is told, before each token, what share of heads was slow in its step.
        hooks = Hooks(logs_slow_share=hasattr(self._streamer, "note_slow_share"))
        loop = Loop(replace(self._request, settings=settings), prompts, first_logits.shape[1], hooks)
        cache.unsettle(slice(None))
        try:
            with closing(loop.columns(driver_for(loop), penalised, first_logits)) as produced:
                for column in produced:
                    if len(self.columns) - settings.made == room:
                        limit = f"the {decoder.position_limit} positions that the model is made for"
                        message = f"The sequence has passed {limit}, so what follows may be nonsense."
                        warnings.warn(message, SFIWarning, stacklevel=6)
                    self.columns.append(column)
                    if hooks.logs_slow_share:
                        self._streamer.note_slow_share(column.slow_share)
                    if self._streamer is not None:
                        self._streamer.put(column.tokens)
        except NoChances:  # the prompt's K and V may hold NaN
            cache.crop([count * (not settings.made) for count in self.reused])
            raise
        transcript, longer = loop.transcript, []
        for number, (prompt, tokens) in enumerate(zip(prompts, transcript.given_out, strict=True)):
            longer.append(prompt.followed_by(prompt.ids.new_tensor(tokens), decoder.spec.needs_length))
            # A row's last token is never fed back, so the cache does not hold it.
            token_keys = longer[-1].token_keys[: max(len(longer[-1]) - 1, len(prompt))]
            cache.extend(number, token_keys, settings.exact, is_live=transcript.is_level(number))
        return longer, transcript.have_ended
