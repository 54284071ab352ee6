"""What a pipeline file says. Secrets stay as written: see `pumphouse.secrets`."""

from functools import cached_property
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    model_validator,
)

from pumphouse.names import TablePattern, TargetTemplate
from pumphouse.schema import Policy
from pumphouse.tables import Table

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]*$"
DEFAULT_OUTBOX_MIB = 64

PipelineName = Annotated[str, StringConstraints(pattern=NAME_PATTERN, max_length=63)]
# A sink's name must fit into PostgreSQL's application_name, beside the pipeline's id.
SinkName = Annotated[str, StringConstraints(pattern=NAME_PATTERN, max_length=32)]
_TableName = Annotated[
    str, StringConstraints(max_length=512), AfterValidator(lambda text: TablePattern(text).written)
]


def type_of_scheme(scheme: str) -> str:
    scheme = scheme.strip().lower()
    return "postgres" if scheme == "postgresql" else scheme


def _lower(written: object) -> object:
    return written.strip().lower() if isinstance(written, str) else written


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, written: Any) -> Any:
        if not isinstance(written, dict):
            return written
        folded = {key.lower(): value for key, value in written.items()}
        if len(folded) < len(written):
            raise ValueError("a key is given twice, in different letter case. Keep one")
        return cls._with_defaults(folded)

    @classmethod
    def _with_defaults(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields


class EndpointSpec(Spec):
    type: Annotated[str, AfterValidator(type_of_scheme)]
    url: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] = Field(repr=False)

    @classmethod
    def _with_defaults(cls, fields: dict[str, Any]) -> dict[str, Any]:
        scheme, found, _ = str(fields.get("url")).partition("://")
        return {"type": scheme} | fields if found and scheme.isalnum() else fields


class SourceSpec(EndpointSpec):
    tables: list[_TableName] = Field(min_length=1)

    @property
    def patterns(self) -> list[TablePattern]:
        return [TablePattern(written) for written in self.tables]


class SinkSpec(EndpointSpec):
    target: Annotated[str, AfterValidator(lambda text: TargetTemplate(text).written)] = (
        "{schema}.{table}"
    )
    tables: list[_TableName] | None = Field(default=None, min_length=1)
    backfill: bool = True
    schema_changes: Annotated[Policy, BeforeValidator(_lower)] = "safe"

    @cached_property
    def patterns(self) -> list[TablePattern]:
        return [TablePattern(written) for written in self.tables or ()]

    def takes(self, table: Table) -> bool:
        return not self.patterns or any(
            pattern.matches(table.schema, table.name) for pattern in self.patterns
        )

    def target_of(self, pipeline: str, table: Table) -> tuple[str, str]:
        """The schema and name that a table has at this sink."""
        return TargetTemplate(self.target).fill(pipeline, table.schema, table.name)


class PipelineSpec(Spec):
    source: SourceSpec
    sinks: dict[SinkName, SinkSpec] = Field(min_length=1)
    outbox_mib: int = Field(default=DEFAULT_OUTBOX_MIB, ge=1, le=65536)
