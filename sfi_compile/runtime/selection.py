"""From a slow step's evidence to the slow heads' new selections."""

from collections.abc import Callable

from sfi_compile.kernels import Kernels
from sfi_compile.kernels.buffers import Evidence, Heads, Policy, Ranking, Rows
from sfi_compile.runtime.custom_selector import custom_scores
from sfi_compile.selectors import PaperSelector, Selector


def select_anew(
    kernels: Kernels, selector: Selector, evidence: Evidence, rows: Rows, heads: Heads, ranking: Ranking, policy: Policy
) -> None:
    score: Callable[..., None] = custom_scores
    if not callable(selector):
        score = kernels.paper_scores if isinstance(selector, PaperSelector) else kernels.lookahead_scores
    score(selector, evidence, rows, heads, ranking, policy)
    kernels.top_k(rows, heads, ranking, policy)
    kernels.keep(evidence, rows, heads, ranking, policy)
