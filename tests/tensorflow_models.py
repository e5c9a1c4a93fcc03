"""Small TensorFlow models, as the bytes of their files."""

import io
import zipfile

import pytest

tf = pytest.importorskip("tensorflow")

FLOAT = 'attr { key: "T" value { type: DT_FLOAT } }'


def node(name, op, *inputs, attributes=FLOAT):
    reads = " ".join(f'input: "{each}"' for each in inputs)
    return f'node {{ name: "{name}" op: "{op}" {reads} {attributes} }}\n'


def placeholder(name):
    dtype = 'attr { key: "dtype" value { type: DT_FLOAT } }'
    shape = 'attr { key: "shape" value { shape {} } }'
    return node(name, "Placeholder", attributes=f"{dtype} {shape}")


def constant(name, tensor):
    dtype = 'attr { key: "dtype" value { type: DT_FLOAT } }'
    value = f'attr {{ key: "value" value {{ tensor {{ dtype: DT_FLOAT {tensor} }} }} }}'
    return node(name, "Const", attributes=f"{dtype} {value}")


def graph_def(build):
    with tf.Graph().as_default() as graph:
        build()
    return graph.as_graph_def()


def zipped(folder):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in folder.rglob("*"):
            archive.write(path, path.relative_to(folder.parent))
    return buffer.getvalue()


def saved_model(folder, root, **signatures):
    """Each signature is a Python function, followed by the specs of its arguments."""
    functions = {
        name: tf.function(function, input_signature=specs, autograph=False)
        for name, (function, *specs) in signatures.items()
    }
    tf.saved_model.save(root, str(folder), functions)
    return zipped(folder)


def keras_file(model, path):
    model.save(str(path))
    return path.read_bytes()
