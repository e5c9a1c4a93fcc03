"""Reads protobuf's text format without a schema, so that unknown settings can be named."""

from typing import TypeAlias

from google.protobuf.text_format import ParseError, Tokenizer

from tensorkiln.errors import InvalidModel

Message: TypeAlias = dict[str, list["str | Message"]]
"""Any field may repeat, and every scalar is text."""

_CLOSERS = {"{": "}", "<": ">"}
_MOST_DEPTH = 32


def parse(text: str) -> Message:
    try:
        return _message(Tokenizer(text.splitlines()), None, 0)
    except ParseError as error:
        # The message quotes the line between the place and the cause, and a line may be long.
        text = str(error)
        short = text if len(text) < 300 else f"{text[:150]} ... {text[-150:]}"
        raise InvalidModel(f"it cannot be read at {short}") from None


def _message(tokens: Tokenizer, closer: str | None, depth: int) -> Message:
    if depth > _MOST_DEPTH:
        raise _error(tokens, "It is nested too deeply.")
    message: Message = {}
    while not (tokens.TryConsume(closer) if closer else tokens.AtEnd()):
        if tokens.AtEnd():
            raise ParseError(f'its end: Expected "{closer}".')
        values = message.setdefault(tokens.ConsumeIdentifier(), [])
        tokens.TryConsume(":")
        if not tokens.TryConsume("["):
            values.append(_value(tokens, depth))
        elif not tokens.TryConsume("]"):
            values.append(_value(tokens, depth))
            while tokens.TryConsume(","):
                values.append(_value(tokens, depth))
            tokens.Consume("]")
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    return message


def _value(tokens: Tokenizer, depth: int) -> str | Message:
    token: str = tokens.token
    if token.startswith(("'", '"')):
        return str(tokens.ConsumeString())
    if token not in _CLOSERS and not token.lstrip("+-.")[:1].isalnum():
        raise _error(tokens, "Expected a value.")
    tokens.NextToken()
    return _message(tokens, _CLOSERS[token], depth + 1) if token in _CLOSERS else token


def _error(tokens: Tokenizer, message: str) -> Exception:
    """With the line and column."""
    return tokens.ParseError(message)  # type: ignore[arg-type]  # The stubs are wrong.
