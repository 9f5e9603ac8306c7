"""The ops that only a rewritten graph calls. A cache that grows is not in the graph, so they get None for it."""

from sfi_compile.adapter import view_write
from sfi_compile.runtime.ops import define, define_served

trigger = define_served(
    "trigger", "Tensor query, Tensor? mask, Tensor? token_ids, Tensor? deepest_keys, int value_size"
)
# All layers' K and V are arguments so that a compiler keeps them intact while the second stream may read them.
join = define_served("join", "Tensor[] keys, Tensor[] values")
write = define(
    "write(Tensor(a!) cache, SymInt[] geometry, str method, str form, SymInt[] numbers, Tensor[] tensors, "
    "Tensor source) -> ()",
    view_write.write,
)
