"""Lowers a decoder to a plan that runs one step. Its kernels are in kernels/decoder/."""

from collections.abc import Mapping
from dataclasses import replace
from math import log2
from typing import Any

import numpy as np

from duolane.backends.graph.arena import Rows
from duolane.backends.graph.decoder.layers import Attention, Decoder, Matrix, Mlp, Norm
from duolane.backends.graph.ir import Graph
from duolane.backends.graph.packing.layout import COUNTS
from duolane.backends.opencl.compiler.lowering import Grid, Lowering
from duolane.backends.opencl.compiler.pipeline import CompiledPlan, assemble
from duolane.backends.opencl.compiler.source import render
from duolane.backends.opencl.compiler.view import View
from duolane.backends.opencl.decoder import table
from duolane.backends.opencl.decoder.layout import (
    GROUP,
    Layout,
    Panels,
    norm_table,
    padded_rows,
    round_up,
)
from duolane.backends.opencl.decoder.table import SPLITS, TILES, TOKENS, WANTED, WORDS, Limits
from duolane.backends.opencl.plan import AllReduce, Extent, Target, TracedTensor
from duolane.backends.steps import BLOCK_TOKENS, MOST_SEQUENCES, MOST_STEP_TOKENS

_INT = np.dtype(np.int32)
_BAND_ROWS = 144  # on a CPU, the activations of so many rows stay in a core's own cache
_PREPARED_ROWS = 6  # by one item on a CPU
_GPU_TILE_ROWS, _GPU_SLICES, _GPU_TEAM = 8, 8, 64


def compile_decoder(
    decoder: Decoder,
    layout: Layout,
    limits: Limits,
    target: Target,
    group_limits: Mapping[str, int],
) -> CompiledPlan:
    step = StepLowering(decoder, layout, limits, target, group_limits)
    # As an input and an output, the cache keeps its memory to itself. It is never copied.
    kept = {table.CACHE: step.cache}
    compiled = assemble(step.lowering, step.inputs | kept, step.outputs | kept)
    plan = compiled.plan
    plan = replace(plan, inputs=plan.inputs[:-1], outputs=plan.outputs[:-1])
    if decoder.shard:
        plan = replace(plan, all_reduces=tuple(map(step.all_reduce, plan.layers)))
    return replace(compiled, plan=plan)


class StepLowering:
    """The kernel calls of a step, in `lowering`."""

    def __init__(
        self,
        decoder: Decoder,
        layout: Layout,
        limits: Limits,
        target: Target,
        group_limits: Mapping[str, int],
    ) -> None:
        """`group_limits` has the most items in a work-group, for layers whose kernels allow few."""
        self._decoder, self._layout, self._target = decoder, layout, target
        self._is_cpu = target.family == "cpu"
        # Two sums for each row, the two sides of a panel, and an activation must fit in registers.
        self._tile_rows = (12 if target.registers >= 32 else 6) if self._is_cpu else _GPU_TILE_ROWS
        self._codes = self._is_cpu and layout.weight_type == "int8"
        self._coded_scales = self._tile_rows * GROUP // 2  # in floats, from the group's start
        self._coded_group = round_up(self._coded_scales + self._tile_rows, 16)
        self._most, self._group_limits = limits.counts, group_limits
        self._kind = TOKENS  # which rows the next calls work on
        self._streams: dict[str, int] = {}  # the kind of each one's rows
        self._width = round_up(decoder.embedding.inputs, GROUP)

        self.lowering = lowering = Lowering(Graph((), (), (), {}, {}, 0), target, {})
        words = limits.counts[WORDS]
        self._table = lowering.scratch((words,), _INT, rows=Rows(WORDS, words))
        self.cache = lowering.scratch((limits.blocks, *layout.block_shape), layout.cache_type)
        self.inputs = {
            COUNTS: lowering.scratch((len(limits.counts),), _INT),
            table.TABLE: self._table,
        }
        self._rotary = {}
        if decoder.rotary is not None:
            self._rotary["rotary"] = lowering.constant(layout.rotary(decoder.rotary))
        self.outputs = {table.LOGITS: self._logits()}

        first = lowering.calls[0]
        kernel = replace(first.kernel, source=self._common() + first.kernel.source)
        lowering.calls[0] = replace(first, kernel=kernel)

    def all_reduce(self, stream: TracedTensor) -> AllReduce:
        tile = (self._tile_rows, GROUP) if self._is_cpu else None
        kind = self._streams[stream.port.name]
        return AllReduce(stream.after, stream.port.offset, self._width, kind, tile)

    @property
    def _team(self) -> int:
        return self.lowering.target.group_of(_GPU_TEAM)

    def _begin(self, layer: str) -> None:
        self.lowering.begin(layer, self._group_limits.get(layer))

    def _stream(self) -> View:
        """Memory for the stream's next values. A shard's are named, to be found and summed."""
        stream = self._rows(self._width)
        if self._decoder.shard:
            self._streams[name := f"stream {len(self._streams)}"] = self._kind
            self.lowering.define(name, stream)
        return stream

    def _logits(self) -> View:
        decoder, lowering = self._decoder, self.lowering
        head = self._layout.plain(decoder.head)
        head_weights = lowering.constant(head.data)
        is_tied = decoder.embedding is decoder.head
        stream = self._embed(
            head_weights
            if is_tied
            else lowering.constant(self._layout.plain(decoder.embedding).data)
        )
        for number, (attention, mlp) in enumerate(decoder.layers):
            mixed = self._attention(stream, attention, self.cache.slice(1, number, 1))
            self._begin("output")
            if attention is decoder.layers[-1][0]:  # from here on, no other row needs these
                self._kind = WANTED
                stream = self._prepared(stream, picks=True)
            if self._codes or self._kind == WANTED:
                mixed = self._prepared(mixed, picks=self._kind == WANTED, codes=self._codes)
            stream = self._mlp(self._added(stream, mixed, attention.output), mlp)
        self._begin("head")
        x = self._prepared(stream, decoder.norm, codes=self._codes)
        shape = (MOST_SEQUENCES, round_up(decoder.head.outputs, GROUP))
        logits = lowering.scratch(shape, rows=Rows(WANTED, MOST_SEQUENCES))
        self._product(x, head, "logits", {"w": head_weights}, {"y": logits})
        return logits

    def _embed(self, weights: View) -> View:
        self._begin("embedding")
        reads, stream = {"step": self._table, "w": weights}, self._stream()
        if (positions := self._decoder.positions) is not None:
            reads["positions"] = self.lowering.constant(padded_rows(positions))
        pieces = self._width // GROUP if self._is_cpu else self._width
        self.lowering.launch(
            "decoder/embed.cl",
            reads,
            {"y": stream},
            Grid((MOST_STEP_TOKENS * pieces,), extent=Extent(TOKENS, times=pieces)),
            PIECES=pieces,
            has_positions=positions is not None,
            shard=self._decoder.shard,
        )
        return stream

    def _attention(self, stream: View, attention: Attention, cache: View) -> View:
        decoder, lowering = self._decoder, self.lowering
        self._begin("heads")
        x = self._prepared(stream, attention.norm, codes=self._codes)
        q = lowering.scratch((MOST_STEP_TOKENS, decoder.heads * self._layout.head_width))
        panels, writes = self._layout.heads(attention), {"y": q, "cache": cache}
        self._product(x, panels, "heads", self._rotary, writes, has_rotary=bool(self._rotary))

        self._begin("attention")
        mixed = self._rows(round_up(attention.output.inputs, GROUP))
        scale = lowering.constant(np.array([attention.scale * log2(np.e)], np.float32))
        reads = {"q": q, "cache": cache, "scale": scale}
        if not self._is_cpu:
            extent = Extent(TOKENS, times=decoder.heads)
            self._launch("attend", reads, {"y": mixed}, extent, self._team, TEAM=self._team)
            return mixed
        floats = self._layout.head_width + 2 * self._target.lanes
        partials = {"partials": lowering.scratch((self._most[TILES], decoder.heads, floats))}
        extent, many = Extent(TILES, times=decoder.kv_heads), self._tile_rows // 2
        self._launch("attend", reads, {"y": mixed, **partials}, extent, MANY=many)
        self._launch("join", partials, {"y": mixed}, Extent(SPLITS, times=decoder.heads))
        return mixed

    def _mlp(self, stream: View, mlp: Mlp) -> View:
        self._begin("up")
        x = self._prepared(stream, mlp.norm, codes=self._codes)
        inner = self._rows(round_up(mlp.up.outputs, GROUP))
        panels = self._layout.gated(mlp) if mlp.gate else self._layout.plain(mlp.up)
        finish = "gated" if mlp.gate else "activated"
        self._product(x, panels, finish, {}, {"y": inner}, activation=mlp.activation)
        self._begin("down")
        x = self._prepared(inner, codes=True) if self._codes else inner
        return self._added(stream, x, mlp.down)

    def _added(self, stream: View, x: View, matrix: Matrix) -> View:
        """The stream plus a product."""
        total, panels = self._stream(), self._layout.plain(matrix)
        if self._decoder.shard and self._decoder.shard.rank:
            self._product(x, panels, "activated", {}, {"y": total}, activation="")
        else:
            self._product(x, panels, "residual", {"stream": stream}, {"y": total})
        return total

    def _prepared(
        self, x: View, norm: Norm | None = None, *, picks: bool = False, codes: bool = False
    ) -> View:
        y = self._rows(x.shape[1])
        self._launch(
            "prepare",
            {"x": x} | ({"norm": self.lowering.constant(norm_table(norm))} if norm else {}),
            {"y": y},
            Extent(self._kind, per=_PREPARED_ROWS if self._is_cpu else 1),
            self._team,
            TEAM=self._team,
            ROWS_EACH=_PREPARED_ROWS,
            picks=picks,
            codes=codes,
            has_norm=bool(norm),
            has_bias=norm and norm.bias is not None,
            is_centred=norm and norm.is_centred,
        )
        return y

    def _product(
        self,
        x: View,
        panels: Panels,
        finish: str,
        reads: dict[str, View],
        writes: dict[str, View],
        **parameters: Any,
    ) -> None:
        reads = {"x": x, **reads}
        if "w" not in reads:
            reads["w"] = self.lowering.constant(panels.data)
        if panels.bias is not None:
            reads["bias"] = self.lowering.constant(panels.bias)
        side = self._layout.side
        items = max(side, self.lowering.target.group_of(_GPU_SLICES * side))
        rows = _BAND_ROWS if self._is_cpu else self._tile_rows
        self._launch(
            "product",
            reads,
            writes,
            Extent(self._kind, per=rows, times=len(panels.data)),
            items,
            SLICES=items // side,
            BAND_ROWS=rows,
            PANELS=len(panels.data),
            DEPTH=panels.depth,
            X_GROUP=self._coded_group if self._codes else self._tile_rows * GROUP,
            finish=finish,
            has_bias=panels.bias is not None,
            **parameters,
        )

    def _launch(
        self,
        name: str,
        reads: dict[str, View],
        writes: dict[str, View],
        extent: Extent,
        team: int = 1,
        **parameters: Any,
    ) -> None:
        """`extent` counts a CPU's items. On a GPU, each is a work-group of `team` items."""
        team = 1 if self._is_cpu else team
        extent = replace(extent, times=extent.times * team)
        self.lowering.launch(
            f"decoder/{self._target.family}/{name}.cl",
            {"step": self._table, "count": self._table.slice(0, self._kind, 1), **reads},
            writes,
            Grid((extent.items(self._most[extent.kind]),), (team,), extent),
            COLUMNS=writes["y"].shape[1],
            **parameters,
        )

    def _rows(self, columns: int) -> View:
        return self.lowering.scratch((round_up(MOST_STEP_TOKENS, self._tile_rows), columns))

    def _common(self) -> str:
        decoder, layout = self._decoder, self._layout
        sizes = {
            "WIDTH": self._width,
            "TRUE_WIDTH": decoder.embedding.inputs,
            "HEADS": decoder.heads,
            "KV_HEADS": decoder.kv_heads,
            "HEAD_WIDTH": layout.head_width,
            "TRUE_HEAD_WIDTH": decoder.head_width,
            "HEAD_SIZE": BLOCK_TOKENS * layout.head_width,
            "BLOCK_TOKENS": BLOCK_TOKENS,
            "BLOCK_SIZE": self.cache.strides[0],
            "SIDE": layout.side,
            "GROUP": GROUP,
            "GROUP_BYTES": layout.group_bytes,
            "TILE_ROWS": self._tile_rows,
            "TILE_TOKENS": table.TILE_TOKENS,
            "SEGMENT": table.SEGMENT,
            "CODED_SCALES": self._coded_scales,
            "CODED_GROUP": self._coded_group,
        }
        return render(
            "decoder/common.cl",
            sizes=sizes,
            target=self._target,
            weight_type=layout.weight_type,
            has_half_cache=layout.has_half_cache,
        )
