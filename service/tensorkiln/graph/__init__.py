"""Graphs as any format has them: nodes joined by named tensors."""
