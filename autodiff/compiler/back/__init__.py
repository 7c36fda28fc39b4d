"""From scheduled loop nests to LLVM IR text."""
