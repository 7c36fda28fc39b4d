"""From terms to scheduled loop nests: what is stored, what is fused, and in which order loops run."""
