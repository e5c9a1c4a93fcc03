"""Versions and their status, laid out for a person."""

from contextlib import suppress

from rich.text import Text

from tensorkiln.cli import output
from tensorkiln.client import Client, KilnError, Metadata, Status
from tensorkiln.client.documents import Candidate, Port, Verification, Weights

_COLOURS = {"ready": "green", "failed": "red"}


def state_of(status: Status) -> Text:
    state = status["state"]
    stage = f" ({status['stage']})" if state == "compiling" and status["stage"] else ""
    return output.styled(state + stage, _COLOURS.get(state, "yellow"))


def engine_of(status: Status) -> str | None:
    engine = status["engine"]
    return engine and f"{engine['runtime']} {engine['device']} {engine['precision']}"


def shares_of(weights: Weights) -> dict[str, str]:
    total = sum(weights.values())
    return {version: f"{100 * weight / total:.4g}%" for version, weight in weights.items()}


def show_status(client: Client, status: Status, as_json: bool) -> None:
    if as_json:
        output.dump(status)
        return
    _show_facts(status)
    # Without an engine, asking would wait for one.
    if status["engine"]:
        with suppress(KilnError):
            _show_tensors(client.metadata(status["name"], status["version"]))
    if status["report"]:
        _show_candidates(status["report"]["candidates"])
    output.table(
        ("NAME", "STATE", "ERROR"),
        [
            (other["name"], other["state"], other["error"] and other["error"]["error"])
            for other in status["other_signatures"]
        ],
        "Other signatures",
    )
    output.notes(status["notes"])


def _show_facts(status: Status) -> None:
    engine, report, error = status["engine"], status["report"], status["error"]
    title = output.styled(f"{status['name']}:{status['version']}  ", "bold")
    output.say(Text.assemble(title, state_of(status)))
    about = [status["format"], output.size(status["size"]), output.moment(status["created_at"])]
    stages = [each for each in report["stages"] if each["seconds"] >= 0.005] if report else []
    output.facts(
        error=error and output.styled(f"{error['error']} [{error['code']}]", "red"),
        upload=", ".join(filter(None, about)),
        options=" ".join(f"{name}={value}" for name, value in status["options"].items()),
        engine=engine and f"{engine_of(status)}{', from the cache' * engine['cached']}",
        fallback=engine and engine["fallback_reason"],
        batching=engine and f"{'on' if engine['batching'] else 'off'}: {engine['batching_reason']}",
        verified=report and report["verification"] and _verdict(report["verification"]),
        compile=", ".join(f"{each['name']} {each['seconds']:.2f} s" for each in stages),
    )


def _verdict(check: Verification) -> str:
    if check["skipped"] or check["error"] is None:
        return f"no: {check['skipped']}"
    verdict = f"error {check['error']:.2g} against {check['reference']}"
    if (tolerance := check.get("tolerance")) is not None:
        verdict += f" (tolerance {tolerance:g})"
    if (agreement := check.get("agreement")) is not None:
        verdict += f", top-1 agreement {agreement:.1%}"
    return f"{verdict}, in {check['cases']} cases ({check['inputs']})"


def _show_tensors(ports: Metadata) -> None:
    rows = [_port("input", port) for port in ports["inputs"]]
    rows += [_port("output", port) for port in ports["outputs"]]
    output.table(("", "NAME", "DATATYPE", "SHAPE"), rows, "Tensors")


def _port(side: str, port: Port) -> list[object]:
    notes = port.get("parameters", {})
    kind = "optional" if notes.get("optional") else side
    return [kind, port["name"], port["datatype"], "any" if notes.get("any_rank") else port["shape"]]


def _show_candidates(candidates: list[Candidate]) -> None:
    """The quickest first, so that it shows at once what a larger tolerance would gain."""
    chosen = next((each["items_per_second"] for each in candidates if each["chosen"]), None)
    rows = []
    for each in sorted(candidates, key=lambda each: -(each["items_per_second"] or 0)):
        rate, agreement = each["items_per_second"], each.get("agreement")
        rows.append(
            [
                each["name"],
                each["runtime"],
                each["precision"],
                rate and output.number(rate),
                f"{rate / chosen:.2f}x" if rate and chosen else None,
                each.get("latency_ms"),
                None if each["error"] is None else f"{each['error']:.2g}",
                None if agreement is None else f"{agreement:.1%}",
                output.styled("chosen", "green") if each["chosen"] else each["rejected"],
            ]
        )
    figures = ("ITEMS/S", "SPEED", "MS", "ERROR", "TOP-1")
    output.table(("NAME", "RUNTIME", "PRECISION", *figures, "VERDICT"), rows, "Candidates")
