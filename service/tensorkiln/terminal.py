"""Keeps text from a model, a client or a server from acting on a terminal."""


def printable(text: str) -> str:
    """Line breaks, escape sequences and changes of direction are spelled out, as Python would."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
