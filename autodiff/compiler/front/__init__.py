"""From a graph to terms: a few kinds of real-valued array operations, simplified as they are built."""
