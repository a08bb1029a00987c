"""Whether a law keeps its plant safe: proofs, sampling and stability."""
