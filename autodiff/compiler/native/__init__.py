"""What generated code calls: vector math, matrix routines and the thread pool, as LLVM IR text.

Start at `library.Library`. The text names its outside symbols and holds no address, so its machine code can be cached.
"""
