"""Asks for graphs, and reads the drawings back."""

from xml.etree import ElementTree

SVG = "{http://www.w3.org/2000/svg}"


def get(served, **query):
    return served.http.get(f"{served.path}/graph", params=query)


def graph(served, **query):
    return get(served, **query).raise_for_status().json()


def ops(document):
    return [node["op"] for node in document["nodes"] if node["kind"] == "op"]


def node(document, op):
    return next(each for each in document["nodes"] if each["op"] == op)


def culprits(document):
    return {each["name"] for each in document["nodes"] if each["culprit"]}


def wires(document):
    """Each edge as the ops at its ends, with its type and shape."""
    names = {each["id"]: each["op"] for each in document["nodes"]}
    return [
        (names[e["from"]], names[e["to"]], e["datatype"], e["shape"]) for e in document["edges"]
    ]


def drawing(served, **query):
    """The boxes and frames of the SVG by id, each as its classes and its lines of text."""
    root = ElementTree.fromstring(get(served, format="svg", **query).raise_for_status().content)
    return {
        group.get("id"): (group.get("class").split(), [t.text for t in group.iter(f"{SVG}text")])
        for group in root.iter(f"{SVG}g")
        if group.get("class", "").startswith(("node", "cluster"))
    }


def failed(server, model, **options):
    response = server.upload(model, **options)
    assert response.status_code == 422, response.text
    return server.model(response.url.path.rpartition("/")[2])
