from tensorkiln.formats.original import Found
from tensorkiln.formats.unpack import Upload


def recognize(upload: Upload) -> Found | None:
    return None
