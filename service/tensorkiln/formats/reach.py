"""What leads to what, in a graph that may be unsorted or have cycles."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def reachable(starts: Iterable[T], links: Callable[[T], Iterable[T]]) -> set[T]:
    """The starts, and all that their links lead to."""
    reached: set[T] = set()
    frontier = set(starts)
    while frontier:
        reached |= frontier
        frontier = {linked for each in frontier for linked in links(each) if linked not in reached}
    return reached
