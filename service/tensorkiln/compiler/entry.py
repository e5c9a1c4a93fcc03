"""Where the confined child starts."""

from contextlib import suppress
from pathlib import Path

from tensorkiln.compiler.inspection import pictures
from tensorkiln.compiler.job import OUTCOME_FILE, TASK_FILE, Outcome, Task
from tensorkiln.compiler.journal import Journal
from tensorkiln.compiler.pipeline import Compilation
from tensorkiln.documents import Problem
from tensorkiln.errors import CompileError, CompileLimit
from tensorkiln.formats import families

# Worked out once in the zygote, instead of in every child.
families.preload()
with suppress(ImportError):
    import openvino  # noqa: F401


def main(readable: Path, writable: Path, confinement: list[str]) -> None:
    task = Task.model_validate_json((readable / TASK_FILE).read_bytes())
    journal = Journal(writable, confinement)
    compilation = Compilation(task, readable, journal)
    try:
        portable, build = compilation.run()
        outcome = Outcome(portable=portable, build=build)
    except (CompileError, MemoryError) as error:
        limit = CompileLimit("the compile ran out of memory; raise --compile-memory")
        cause = error if isinstance(error, CompileError) else limit
        pictures.mark_culprits(cause, writable)
        problem = Problem(**cause.document())
        outcome = Outcome(format=compilation.format, problem=problem, report=journal.report)
    (writable / OUTCOME_FILE).write_text(outcome.model_dump_json())
