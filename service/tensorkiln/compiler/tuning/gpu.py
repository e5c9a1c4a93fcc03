"""The designs that are tried on a GPU. Each builds on the best of those before it."""

from dataclasses import replace
from functools import cache, partial

from tensorkiln.compiler.designs import Design
from tensorkiln.compiler.rewrites import rewritten
from tensorkiln.compiler.rewrites.fusion import fuse, may_be_transformer
from tensorkiln.compiler.rewrites.half import to_fp16
from tensorkiln.compiler.tuning import obstacles
from tensorkiln.compiler.tuning.contest import Contest


def challenge_on_gpu(contest: Contest) -> None:
    workshop, design = contest.workshop, contest.best.design
    model = workshop.imported.model
    graphs = replace(design, name=f"{design.name}, CUDA graphs", cuda_graphs=True)
    if obstacle := obstacles.to_cuda_graphs(workshop):
        workshop.enter(graphs, obstacle)
    elif contest.challenge(graphs):
        design = graphs
    if may_be_transformer(model):
        source = cache(partial(rewritten, design.source(), fuse))
        if contest.challenge(fused := replace(design, name=f"{design.name}, fused", source=source)):
            design = fused
    if not workshop.task.options.tolerance or workshop.precision != "fp32":
        return

    # Tensor cores want a convolution's channels last.
    convolves = any(node.op_type == "Conv" for node in model.graph.node)
    layouts: list[dict[str, str | int]] = [{"prefer_nhwc": 1}, {}] if convolves else [{}]
    half = replace(design, source=cache(partial(rewritten, design.source(), to_fp16)))
    for base, precision, settings in (half, "fp16", {}), (design, "tf32", {"use_tf32": 1}):
        for layout in layouts:
            if contest.challenge(_lowered(base, precision, layout | settings)):
                break


def _lowered(design: Design, precision: str, settings: dict[str, str | int]) -> Design:
    layout = ", channels last" if "prefer_nhwc" in settings else ""
    name = f"{design.name}{layout}, {precision}"
    return replace(design, name=name, lowered_to=precision, settings=settings)
