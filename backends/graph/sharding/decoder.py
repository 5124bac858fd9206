"""A rank's part of a decoder: a narrower decoder, whose KV cache has only its own heads."""

from dataclasses import replace

from duolane.backends.graph.decoder.layers import Attention, Decoder, Matrix, Mlp, Shard
from duolane.backends.graph.sharding.shares import check_heads, share_out
from duolane.models.errors import BadConfig

_GROUP = 64  # a wide MLP is shared out in the groups of rows that kernels and 8-bit weights have


def split_decoder(decoder: Decoder, ranks: int) -> list[Decoder]:
    """Raises BadConfig."""
    check_heads(decoder.heads, ranks)
    if min(decoder.head.outputs, *(mlp.up.outputs for _, mlp in decoder.layers)) < ranks:
        raise BadConfig(f"shards is {ranks}, but the model has fewer words or inner values.")
    parts = []
    for rank, heads in enumerate(share_heads(decoder.heads, decoder.kv_heads, ranks)):
        words = share_out(decoder.head.outputs, ranks)[rank]
        head = decoder.head.columns(words.start, words.stop)
        is_tied = decoder.embedding is decoder.head
        layers = tuple(
            (_attention(attention, heads, decoder, rank), _mlp(mlp, rank, ranks))
            for attention, mlp in decoder.layers
        )
        part = replace(
            decoder,
            embedding=head if is_tied else decoder.embedding.columns(words.start, words.stop),
            positions=None if rank else decoder.positions,
            layers=layers,
            head=head,
            shard=Shard(rank, words),
        )
        parts.append(part)
    return parts


def share_heads(heads: int, kv_heads: int, ranks: int) -> list[range]:
    """Each rank's query heads. Their head of keys goes with them, copied if ranks share it."""
    each = heads // kv_heads
    if ranks <= kv_heads:
        return share_out(heads, ranks, each)
    return [
        range(kv_head * each + own.start, kv_head * each + own.stop)
        for kv_head, sharers in enumerate(share_out(ranks, kv_heads))
        for own in share_out(each, len(sharers))
    ]


def _attention(attention: Attention, heads: range, decoder: Decoder, rank: int) -> Attention:
    width, each = decoder.head_width, decoder.heads // decoder.kv_heads
    own = heads.start * width, heads.stop * width
    keys = heads.start // each * width, -(-heads.stop // each) * width
    return replace(
        attention,
        query=attention.query.columns(*own),
        key=attention.key.columns(*keys),
        value=attention.value.columns(*keys),
        output=_rows(attention.output, *own, rank),
    )


def _mlp(mlp: Mlp, rank: int, ranks: int) -> Mlp:
    inner = mlp.up.outputs
    share = share_out(inner, ranks, _GROUP if inner > _GROUP * (ranks - 1) else 1)[rank]
    own = share.start, share.stop
    gate = mlp.gate.columns(*own) if mlp.gate else None
    return replace(mlp, gate=gate, up=mlp.up.columns(*own), down=_rows(mlp.down, *own, rank))


def _rows(matrix: Matrix, start: int, stop: int, rank: int) -> Matrix:
    """Only the first rank adds the bias."""
    scales, group = matrix.scales, matrix.group
    if scales is not None:
        if start % group:
            raise BadConfig(
                f"The model's 8-bit weights come in groups of {group} rows, and shards would "
                "have to cut through one. Shard the version that is not quantized."
            )
        scales = scales[start // group : -(-stop // group)]
    return Matrix(matrix.values[start:stop], scales, group, None if rank else matrix.bias)
