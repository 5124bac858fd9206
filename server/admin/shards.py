"""A sharded model's part of its description."""

from pydantic import BaseModel, Field

from duolane.server.deployments.loaded_model import LoadedModel


class RankDescription(BaseModel):
    """One part of a sharded model."""

    device: str = Field(description="Such as `cpu:1`, a GPU's address, or `host:NAME`.")
    weights_mib: float = Field(description="Its share of the weights.")
    memory_mib: float = Field(description="With its intermediates, or its share of the KV cache.")


class ShardsDescription(BaseModel):
    """How a model is spread over devices."""

    groups: int = Field(description="How many sets of devices have the model.")
    ranks: list[RankDescription] = Field(description="Those of the first group.")
    all_reduces: int = Field(description="In one run or step.")
    all_reduce_share: float | None = Field(
        description="The part of its runs so far that the first rank spent in all-reduce, waiting "
        "for slower ranks included."
    )

    @classmethod
    def of(cls, model: LoadedModel) -> "ShardsDescription | None":
        if not (model.parts and model.instances):
            return None
        built, (run_ns, all_reduce_ns) = model.parts.built, model.sharded_ns
        sizes = zip(model.instances[0].handle.places, built.sizes, built.rank_bytes, strict=True)
        return cls(
            groups=len({instance.process for instance in model.instances}),
            ranks=[
                RankDescription(
                    device=place,
                    weights_mib=round(size.weight_bytes / 2**20, 3),
                    memory_mib=round(total_bytes / 2**20, 3),
                )
                for place, size, total_bytes in sizes
            ],
            all_reduces=built.all_reduces,
            all_reduce_share=round(all_reduce_ns / run_ns, 4) if run_ns else None,
        )
