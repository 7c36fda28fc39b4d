"""Runs compiled graphs: plans, sessions, guards, the disk cache and the thread pool."""
