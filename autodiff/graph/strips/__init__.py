"""Strip mining: runs the part of a graph that treats the positions along one axis apart, a few positions at a time.

    before:  paths = scan(step, start);  total = sum(paths)                  on 100,000 paths
    after:   total = sum(scan(lambda i: sum(scan(step, start[i]))))          on 250 strips of 400

The compiler's tiles do the same for kernels that follow one another. This goes around loops and matrix routines too,
so a strip's values stay in the cache from its forward pass to its backward pass, and only one strip's are ever held.
Read `dimensions.py` (which axes are one), `regions.py` (what to cut) and `mining.py` (the new graph).
"""
