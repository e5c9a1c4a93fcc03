"""TensorFlow 2: the checkpoint has a graph of the Python objects that owned its variables."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.python.keras.protobuf.saved_metadata_pb2 import SavedMetadata

from tensorkiln.formats.original import Found
from tensorkiln.formats.tensorflow.read import OBJECT_GRAPH, meta_graph, siblings
from tensorkiln.formats.tensorflow.state.naming import Labelled, describe
from tensorkiln.formats.tensorflow.state.variables import Variable
from tensorkiln.training.findings import Findings

_VALUE = "VARIABLE_VALUE"
# Attributes that together mark an optimizer, from one version of Keras or another.
_SIGNS = [
    {"iter", "learning_rate"},
    {"iter", "decay"},
    {"iterations", "_variables"},
    {"_iterations", "_variables"},
]
# Mixed precision wraps one optimizer in another.
_INNER = ("base_optimizer", "inner_optimizer", "_optimizer")


def read(saved: Mapping[str, Variable], found: Found) -> list[Findings]:
    objects = _Objects(saved)
    optimizers = objects.optimizers()
    owned = [dict(objects.variables_of(optimizer)) for optimizer in optimizers]
    weights = set(objects.variables).difference(*owned)
    names = [objects.variables[id_].name for id_ in weights]
    config = _optimizer_config(found) if len(optimizers) == 1 else None
    return [describe([*variables.values()], names, config) for variables in owned]


class _Objects:
    def __init__(self, saved: Mapping[str, Variable]) -> None:
        serialized = saved[OBJECT_GRAPH].read
        assert serialized
        self._nodes = TrackableObjectGraph.FromString(serialized().item()).nodes
        self._children = [{c.local_name: c.node_id for c in n.children} for n in self._nodes]
        values = {
            id_: attribute
            for id_, node in enumerate(self._nodes)
            for attribute in node.attributes
            if attribute.name == _VALUE and attribute.checkpoint_key in saved
        }
        self._labels: dict[int, str] = {id_: value.full_name for id_, value in values.items()}
        uses = Counter(self._labels.values())
        self.variables: dict[int, Variable] = {}
        for id_, value in values.items():
            # The readable name, unless it is missing or shared, as the default "Variable" is.
            path = value.checkpoint_key.removesuffix(f"/.ATTRIBUTES/{_VALUE}")
            name = value.full_name if value.full_name and uses[value.full_name] == 1 else path
            self.variables[id_] = replace(saved[value.checkpoint_key], name=name)

    def optimizers(self) -> list[int]:
        found = {
            id_
            for id_, children in enumerate(self._children)
            if self._nodes[id_].slot_variables or any(sign <= children.keys() for sign in _SIGNS)
        }
        wrappers = {
            id_
            for id_, children in enumerate(self._children)
            if found.intersection(self._inner(id_)) and (id_ in found or "loss_scale" in children)
        }
        return sorted((found | wrappers).difference(*map(self._inner, wrappers)))

    def variables_of(self, optimizer: int) -> Iterator[tuple[int, Labelled]]:
        for part in (optimizer, *self._inner(optimizer)):
            children, weights = self._children[part], dict(self._listed_slots(part))
            for holder in (children.get("_variables"), children.get("loss_scale"), part):
                for attribute, id_ in self._children_of(holder).items():
                    if id_ in self.variables:
                        label = self._labels[id_] or attribute
                        yield id_, Labelled(self.variables[id_], label, weights.get(id_))
            for slot in self._nodes[part].slot_variables:
                id_, weight = slot.slot_variable_node_id, slot.original_variable_node_id
                if id_ in self.variables and weight in self.variables:
                    stated = self.variables[weight].name, slot.slot_name
                    yield id_, Labelled(self.variables[id_], self._labels[id_], *stated)

    def _listed_slots(self, optimizer: int) -> Iterator[tuple[int, str]]:
        """Keras 3 keeps each kind of slot in a list that runs beside its list of weights."""
        lists = {name: self._children[id_] for name, id_ in self._children[optimizer].items()}
        weights = lists.pop("_trainable_variables", {})
        lists.pop("_variables", None)
        for slots in lists.values():
            for index, id_ in slots.items() if slots.keys() == weights.keys() else ():
                if weights[index] in self.variables:
                    yield id_, self.variables[weights[index]].name

    def _inner(self, id_: int) -> list[int]:
        return [child for name, child in self._children[id_].items() if name in _INNER]

    def _children_of(self, id_: int | None) -> dict[str, int]:
        return {} if id_ is None else self._children[id_]


def _optimizer_config(found: Found) -> Any:
    """Keras 2 kept it in the graph at first, and later in a file beside it."""
    if path := siblings(found).get("keras_metadata.pb"):
        nodes = SavedMetadata.FromString(path.read_bytes()).nodes
        texts = [node.metadata for node in nodes if node.node_path == "root"]
    else:
        texts = [node.user_object.metadata for node in meta_graph(found).object_graph_def.nodes[:1]]
    metadata = json.loads(next(iter(texts), "") or "{}")
    return (metadata.get("training_config") or {}).get("optimizer_config")
