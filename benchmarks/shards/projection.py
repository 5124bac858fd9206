"""What more devices should give over a network, from costs that were measured on two."""

from dataclasses import dataclass

from duolane.backends.graph.sharding.decoder import share_heads

DEVICES, GIGABITS = (4, 8), (10, 100)


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int
    attention_share: float  # of the weights that are multiplied
    summed_bytes: int  # in one all-reduce
    gathered_bytes: int = 0  # logits, once in a run

    def busiest_share(self, devices: int) -> float:
        heads = max(map(len, share_heads(self.heads, self.kv_heads, devices)))
        return self.attention_share * heads / self.heads + (1 - self.attention_share) / devices


@dataclass(frozen=True)
class Measured:
    shape: Shape
    one_ms: float
    two_ms: float
    all_reduce_share: float  # of `two_ms`
    all_reduces: int

    def ms(self, devices: int, gigabits: int, hop_ms: float) -> float:
        """A ring takes 2(n - 1) hops, each with an n-th of the values."""
        shape, summing_ms = self.shape, self.two_ms * self.all_reduce_share
        computing_ms, two = self.two_ms - summing_ms, shape.busiest_share(2)
        split_ms = min((self.one_ms - computing_ms) / (1 - two), computing_ms / two)
        compute_ms = computing_ms - split_ms * (two - shape.busiest_share(devices))
        ms_per_byte = 8e3 / (gigabits * 1e9)
        hops = 2 * (devices - 1) * self.all_reduces
        wire_ms = hops * (hop_ms + ms_per_byte * shape.summed_bytes / devices)
        # The copying and adding that two ranks did for half of the values each.
        local_ms = summing_ms * 2 * (devices - 1) / devices
        return compute_ms + wire_ms + local_ms + ms_per_byte * shape.gathered_bytes


def table(models: dict[str, Measured], hop_ms: float) -> str:
    columns = [(devices, gigabits) for devices in DEVICES for gigabits in GIGABITS]
    names = [f"{devices} devices, {gigabits} Gbit/s" for devices, gigabits in columns]
    rows = [["Projection", "2 devices, measured", *names], ["---"] * (2 + len(columns))]
    for name, measured in models.items():
        times_ms = [measured.two_ms, *(measured.ms(*column, hop_ms) for column in columns)]
        rows.append([name, *(f"{measured.one_ms / ms:.2f} ({ms:.3g} ms)" for ms in times_ms)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows) + (
        "\n\nSpeeds are against one device. All but the first column are a projection, not a "
        f"measurement: each hop takes the {hop_ms * 1e3:.0f} µs of TCP on loopback, and the link's "
        "full rate. A real network adds its own latency."
    )
