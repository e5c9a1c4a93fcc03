"""Reads `/metrics` as Prometheus does."""

from prometheus_client.parser import text_string_to_metric_families


def samples(server):
    text = server.http.get("/metrics").raise_for_status().text
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


def figure(server, name, **labels):
    """The sum over the series that have these labels."""
    return sum(
        sample.value
        for sample in samples(server)
        if sample.name == f"tensorkiln_{name}" and labels.items() <= sample.labels.items()
    )
