"""Brings a model's opsets within the range that the runtime loads."""

from contextlib import suppress
from functools import cache

import onnx
import onnx.version_converter

from tensorkiln.errors import UnsupportedOp
from tensorkiln.formats.onnx import walk
from tensorkiln.formats.onnx.repairs import legacy
from tensorkiln.runtimes.ort import explain, open_session, session_options

_OLDEST = 7
_UPGRADE_TO = 13
_ML = "ai.onnx.ml"


def fit_to_runtime(model: onnx.ModelProto) -> None:
    newest_ir, newest = runtime_limits()
    model.ir_version = min(model.ir_version, newest_ir)
    used = {walk.domain_of(node) for node in walk.all_nodes(model)} | {""}
    imports = [entry for entry in model.opset_import if walk.domain_of(entry) in used]
    walk.keep_only(model.opset_import, imports or model.opset_import)
    for domain, version in walk.opsets_of(model).items():
        if version > newest.get(domain, version):
            _convert(model, domain, version, newest[domain])
        elif domain == "" and version < _OLDEST:
            _convert(model, domain, version, _UPGRADE_TO)


@cache
def runtime_limits() -> tuple[int, dict[str, int]]:
    """The newest IR version and opsets that the runtime loads. It tells only by refusing."""

    def loads(ir_version: int, opsets: dict[str, int]) -> bool:
        model = onnx.parser.parse_model("g (float x) => (float y) { y = Identity(x) }")
        model.ir_version = ir_version
        for domain, version in ({"": _UPGRADE_TO} | opsets).items():
            model.opset_import.add(domain=domain, version=version)
        with suppress(Exception):
            return bool(open_session(model.SerializeToString(), "cpu", session_options()))
        return False

    ir = next(version for version in range(onnx.IR_VERSION, 0, -1) if loads(version, {}))
    return ir, {
        domain: next(version for version in range(known, 0, -1) if loads(ir, {domain: version}))
        for domain, known in _known_opsets().items()
    }


def _known_opsets() -> dict[str, int]:
    return {"": onnx.defs.onnx_opset_version(), _ML: onnx.defs.onnx_ml_opset_version()}


def _convert(model: onnx.ModelProto, domain: str, source: int, goal: int) -> None:
    try:
        if source > _known_opsets()[domain]:
            raise RuntimeError("that opset is newer than this server's ONNX library")
        if _means_the_same(model, domain, source, goal):
            for imports in (model.opset_import, *(each.opset_import for each in model.functions)):
                for entry in imports:
                    if walk.domain_of(entry) == domain:
                        entry.version = goal
        elif domain == "":
            if source < _OLDEST:
                legacy.upgrade_to_opset_7(model)
            model.CopyFrom(onnx.version_converter.convert_version(model, goal))
        else:
            raise RuntimeError("one of its ops changed between them")
    # The converter raises several unrelated classes from C++.
    except Exception as error:
        oldest = _OLDEST if domain == "" else 1
        raise UnsupportedOp(
            f"the model uses {domain or 'ai.onnx'} opset {source}, the runtime takes {oldest} to "
            f"{runtime_limits()[1][domain]}, and it cannot be converted to opset {goal}: "
            f"{explain(error)}. Export it at opset {goal}"
        ) from None


def _means_the_same(model: onnx.ModelProto, domain: str, source: int, goal: int) -> bool:
    def revision(op: str, version: int) -> int | None:
        schema = walk.schema_of(op, version, domain)
        return schema.since_version if schema else None

    ops = {node.op_type for node in walk.all_nodes(model) if walk.domain_of(node) == domain}
    return all(revision(op, source) == revision(op, goal) for op in ops)
