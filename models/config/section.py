"""The base class of a config's sections, which refuses unknown keys and wrong types."""

from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_stray_flags(cls, value: Any, info: ValidationInfo) -> Any:
        """Pydantic would read `true` as the number 1."""
        kind = cls.model_fields[str(info.field_name)].annotation
        values = value if isinstance(value, list) else [value]
        if bool in map(type, values) and bool not in (kind, *get_args(kind)):
            raise ValueError("this key does not take true or false")
        return value
