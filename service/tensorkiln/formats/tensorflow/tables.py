"""The lookup tables of a loaded model."""

from contextlib import suppress

import tensorflow as tf

from tensorkiln.runtimes.tensorflow.session import SessionEngine
from tensorkiln.tensors import Array

TABLES = ("HashTableV2", "MutableHashTableV2")


def tables_of(engine: SessionEngine) -> dict[bytes, tuple[Array, Array]]:
    """The keys and values of each, by the name of its node."""
    graph = engine.session.graph
    with graph.as_default():
        exports = {
            table.name.encode(): tuple(
                tf.raw_ops.LookupTableExportV2(
                    table_handle=table.outputs[0],
                    Tkeys=table.get_attr("key_dtype"),
                    Tvalues=table.get_attr("value_dtype"),
                )
            )
            for table in graph.get_operations()
            if table.type in TABLES
        }
    tables = {}
    for name, export in exports.items():
        # A table that was never filled cannot be exported.
        with suppress(tf.errors.OpError):
            tables[name] = engine.session.run(export)
    return tables
