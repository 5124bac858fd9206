"""Optimisation passes. Each is a function from a graph to an equivalent one, for any device."""

from collections.abc import Callable, Sequence

from duolane.backends.graph.composites import expand_composites
from duolane.backends.graph.ir import Graph
from duolane.backends.graph.passes.affine import fold_affine
from duolane.backends.graph.passes.attention import fuse_attention
from duolane.backends.graph.passes.conversions import type_quantization
from duolane.backends.graph.passes.dynamic import skip_integer_sums
from duolane.backends.graph.passes.elementwise import fuse_chains, fuse_epilogues, fuse_formulas
from duolane.backends.graph.passes.encoders import fuse_gelu, fuse_row_quantization
from duolane.backends.graph.passes.halves import type_halves
from duolane.backends.graph.passes.normalization import fuse_normalization
from duolane.backends.graph.passes.one_token import gather_early
from duolane.backends.graph.passes.quantized import read_quantized, write_quantized
from duolane.backends.graph.passes.simplify import prune, skip_identities

# These leave one node for each operation, with no epilogues, so every engine can use them.
COMMON_PASSES: Sequence[Callable[[Graph], Graph]] = (
    prune,
    type_halves,
    type_quantization,
    expand_composites,
    skip_integer_sums,
    prune,
    skip_identities,
    fuse_normalization,
    fuse_attention,
    fuse_gelu,
    fuse_formulas,
    read_quantized,
    write_quantized,
    fold_affine,
    gather_early,
    prune,
)
FUSIONS = (fuse_row_quantization, fuse_epilogues, fuse_chains, prune)
PASSES = (*COMMON_PASSES, *FUSIONS)


def optimize(graph: Graph, passes: Sequence[Callable[[Graph], Graph]] = PASSES) -> Graph:
    """Run the passes in order, and check after each that every tensor is still defined."""
    for rewrite in passes:
        graph = rewrite(graph)
        defined = {*graph.inputs, *graph.constants}
        for node in graph.nodes:
            if missing := set(node.reads) - defined:
                raise AssertionError(f"{rewrite.__name__} left {sorted(missing)} undefined")
            defined.update(node.outputs)
    return graph
