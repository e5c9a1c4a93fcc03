"""The fields of Triton's ModelConfig that matter here, from its text form or its JSON."""

from typing import Any, get_origin

from pydantic import BaseModel, Field, ValidationError, model_validator
from pydantic.alias_generators import to_snake

from tensorkiln.errors import InvalidModel


class _Message(BaseModel, extra="allow"):
    """Other fields are kept, to be named as not honoured."""

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, given: Any) -> Any:
        """The text form makes a list of every field, and JSON may spell one in camel case."""
        if not isinstance(given, dict):
            return given
        fields = {to_snake(key): value for key, value in given.items() if value is not None}
        for key, field in cls.model_fields.items():
            value = fields.get(key)
            if get_origin(field.annotation) is not list and isinstance(value, list):
                if len(value) != 1:
                    raise ValueError(f"{key} is given {len(value)} times")
                fields[key] = value[0]
        return fields

    def others(self) -> list[str]:
        """Those that are set. JSON from Triton spells out every default."""
        return [key for key, value in (self.model_extra or {}).items() if _is_set(value)]


def _is_set(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_set, value.values() if isinstance(value, dict) else value))
    return value not in (False, "", "0", "false", "False", "FORMAT_NONE", "PRIORITY_DEFAULT")


class Reshape(_Message):
    shape: list[int] = []


class Tensor(_Message):
    name: str = Field(min_length=1)
    data_type: str | None = None
    dims: list[int] = []
    reshape: Reshape | None = None
    label_filename: str = ""


class Latest(_Message):
    num_versions: int = Field(1, ge=0)


class Specific(_Message):
    versions: list[int] = []


class VersionPolicy(_Message):
    latest: Latest | None = None
    specific: Specific | None = None


class InstanceGroup(_Message):
    kind: str = "KIND_AUTO"


class Text(_Message):
    string_value: str = ""


class Parameter(_Message):
    key: str
    value: Text = Text()


class TransactionPolicy(_Message):
    decoupled: bool = False


class ModelConfig(_Message):
    name: str = ""
    platform: str = ""
    backend: str = ""
    max_batch_size: int = Field(0, ge=0)
    input: list[Tensor] = []
    output: list[Tensor] = []
    default_model_filename: str = ""
    version_policy: VersionPolicy = VersionPolicy()
    instance_group: list[InstanceGroup] = []
    parameters: list[Parameter] = []
    dynamic_batching: _Message = _Message()
    sequence_batching: _Message | None = None
    ensemble_scheduling: _Message | None = None
    model_transaction_policy: TransactionPolicy = TransactionPolicy()


def read_settings(document: dict[str, Any]) -> ModelConfig:
    if isinstance(parameters := document.get("parameters"), dict):
        # JSON has an object where the text form has entries.
        entries = [{"key": key, "value": value} for key, value in parameters.items()]
        document = document | {"parameters": entries}
    try:
        return ModelConfig.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        raise InvalidModel(f"{where}: {cause}" if where else cause) from None
