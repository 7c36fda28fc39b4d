"""Calls generated from the real functions' signatures, held against the plain call. Start at `test_signatures`."""
