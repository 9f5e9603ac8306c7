"""`sfi demo` and `sfi generate`."""

import argparse
import sys
from typing import Any

import torch

from sfi_compile import Config, Report, generate, report
from sfi_compile.cli import flags
from sfi_compile.config import LOW_BIT_DTYPES
from sfi_compile.evaluation.inputs import texts
from sfi_compile.instruments import budget_of, most_read_whole
from sfi_compile.models.config import check_prompt_length, position_limit, room_after
from sfi_compile.models.loading import load_config, load_model, tokenizer_for
from sfi_compile.models.refusals import Unsupported

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DEMO_TOPICS = ("assignment", "try", "with", "for", "while")
_DEMO_QUESTION = 'Using the text above, explain in a few sentences what the "while" statement does.'
_DEMO_SELECTED = 512  # at the default budget, a text that a CPU soon prefills would be read whole
_SLOW_MARK = "•"


def add_commands(commands: Any) -> None:
    demo = commands.add_parser("demo", help="watch a small model answer a question about a long text")
    demo.set_defaults(run=_demo, model=DEMO_MODEL, raw=False)
    answer = commands.add_parser("generate", help="answer a prompt file")
    answer.set_defaults(run=lambda arguments: _answer(arguments, texts.read_text(arguments.prompt_file)))
    answer.add_argument("model", help="a Hugging Face name or a local folder")
    answer.add_argument("prompt_file", help="a text file, or - for standard input")
    answer.add_argument("--raw", action="store_true", help="continue the text instead of using the chat template")
    for parser, default in ((demo, 128), (answer, 512)):
        parser.add_argument("--max-new-tokens", type=flags.positive, default=default, help="default: %(default)s")
        parser.add_argument("--exact", action="store_true", help="give the dense model's answer, by drafting with SFI")
        parser.add_argument("--drafts", action="store_true", help="verify several guessed tokens in each step")
        flags.add_shared_flags(parser)
    demo.set_defaults(selected=_DEMO_SELECTED)


def _demo(arguments: argparse.Namespace) -> None:
    _tell(f"Text: pages from Python's language reference.\nQuestion: {_DEMO_QUESTION}")
    _answer(arguments, f"{texts.python_reference(*_DEMO_TOPICS)}\n\n{_DEMO_QUESTION}")


def _answer(arguments: argparse.Namespace, prompt: str) -> None:
    options = flags.checked_options(arguments)
    device, dtype = flags.placement_of(arguments)
    model_config = load_config(arguments.model)
    tokenizer = tokenizer_for(arguments.model)
    uses_template = bool(tokenizer.chat_template) and not arguments.raw
    if uses_template:
        turn = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    ids = torch.tensor([tokenizer(prompt, add_special_tokens=not uses_template, verbose=False).input_ids])

    length = ids.shape[1]
    new_tokens = arguments.max_new_tokens
    check_prompt_length(model_config, length)
    if (room := room_after(model_config, length)) is not None and new_tokens > room:
        new_tokens = room
        _tell(f"The model allows {position_limit(model_config)} positions, which leaves room for {room} new tokens.")

    model = load_model(arguments.model, model_config, device, dtype)
    options["tokenizer"] = tokenizer
    config = Config(**options)
    read = length if length <= most_read_whole(config) else budget_of(config, length)
    _tell(f"{arguments.model} on {device}: {length} prompt tokens, of which a fast step reads {read}.")
    marked = "that was not drafted" if arguments.exact else "whose step was slow for most heads"
    _tell(f"{_SLOW_MARK} marks a token {marked}.\n")
    settings = {
        "attention_mask": torch.ones_like(ids, device=device),
        "max_new_tokens": new_tokens,
        "do_sample": False,
        "pad_token_id": tokenizer.pad_token_id or tokenizer.eos_token_id,
    }
    with report() as summary:
        try:
            # The tokenizer is for a checkpoint's stop strings.
            own = {"options": config, "exact": arguments.exact, "tokenizer": tokenizer}
            own |= {"cache_dtype": arguments.cache_dtype, "drafts": arguments.drafts}
            generate(model, ids, streamer=_MarkingStreamer(tokenizer), **own, **settings)
        except Unsupported as refusal:
            if arguments.cache_dtype in LOW_BIT_DTYPES:
                raise ValueError(f"Cannot use --cache-dtype {arguments.cache_dtype}: {refusal.reason}.") from None
            if arguments.drafts:
                raise ValueError(f"Cannot use --drafts: {refusal.reason}.") from None
            _tell(f"Using transformers' slower loop: {refusal.reason}.\n")
            compiled: Any = torch.compile(model, backend="sfi", options=options)
            # With a processor the loop waits for each token, so that a mark stands before its own.
            settings["logits_processor"] = [lambda ids, scores: scores]
            compiled.generate(ids.to(device), streamer=_CountingStreamer(tokenizer), **settings)
    print(f"\n{summary}")


def _tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class _MarkingStreamer:
    """A transformers streamer that prints each token as it comes, after a mark if its step was slow."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._ids: list[int] | None = None
        self._printed = 0
        self._is_slow = False

    def note_slow_share(self, share: float) -> None:
        self._is_slow = share > 0.5

    def put(self, ids: torch.Tensor) -> None:
        if self._ids is None:  # the prompt
            self._ids = []
            return
        print(_SLOW_MARK if self._is_slow else "", end="")
        self._ids += ids.flatten().tolist()
        # A character split over tokens decodes as U+FFFD until its last byte.
        self._print_new(self._text().rstrip("\ufffd"))

    def end(self) -> None:
        if self._ids:
            self._print_new(self._text() + "\n")

    def _text(self) -> str:
        return self._tokenizer.decode(self._ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _print_new(self, text: str) -> None:
        print(text[self._printed :], end="", flush=True)
        self._printed = max(self._printed, len(text))


class _CountingStreamer(_MarkingStreamer):
    """A streamer for transformers' loop, which does not say how slow a step was."""

    _since: Report | None = None

    def put(self, ids: torch.Tensor) -> None:
        self.note_slow_share(self._since.slow_share if self._since and self._since.steps else 0)
        self._since = Report()
        super().put(ids)
