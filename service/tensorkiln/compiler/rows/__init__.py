"""Proves from the graph that a model treats each row of a batch on its own.

Every tensor gets a symbolic shape in which one symbol stands for the number of rows. The proof
follows that symbol from the inputs to the outputs, through transposes and reshapes, and fails at
any op that mixes values along it, reads its size as a number, or has no rule. It holds for all
values and all sizes, which is what running the model cannot show.
"""

from tensorkiln.compiler.rows.facts import Coupled
from tensorkiln.compiler.rows.proof import prove_independent
from tensorkiln.compiler.rows.steady import is_steady

__all__ = ["Coupled", "is_steady", "prove_independent"]
