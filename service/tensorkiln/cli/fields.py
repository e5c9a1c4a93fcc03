"""Flags made from the fields of a pydantic model, so that each option is declared once."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ByteSize, ValidationError
from pydantic.fields import FieldInfo

from tensorkiln.cli import UsageError

Model = TypeVar("Model", bound=BaseModel)


def add_fields(parser: ArgumentParser, model: type[BaseModel]) -> None:
    for name, field in model.model_fields.items():
        parser.add_argument(_flag(name), default=SUPPRESS, help=_help(field), **_form(field))


def read_fields(flags: Namespace, model: type[Model]) -> Model:
    given = vars(flags).items()
    try:
        return model(**{name: value for name, value in given if name in model.model_fields})
    except ValidationError as error:
        faults = (
            f"{_flag(str(fault['loc'][0]))}: {fault['msg']}" if fault["loc"] else fault["msg"]
            for fault in error.errors()
        )
        raise UsageError("; ".join(faults).replace("Value error, ", "")) from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _form(field: FieldInfo) -> dict[str, Any]:
    if field.annotation is bool:
        return {"action": BooleanOptionalAction if field.default else "store_true"}
    if get_origin(field.annotation) is list:
        return {"action": "append"}
    # It may be one side of a union with None.
    for kind in (field.annotation, *get_args(field.annotation)):
        if get_origin(kind) is Literal:
            return {"choices": get_args(kind)}
    return {}


def _help(field: FieldInfo) -> str:
    text, default = field.description or "", field.default
    if get_origin(field.annotation) is list:
        text += "; repeatable"
    elif default and not field.default_factory:
        shown = default.human_readable() if isinstance(default, ByteSize) else default
        text += f" (default: {shown})"
    return text.replace("%", "%%")
