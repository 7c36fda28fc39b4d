"""Recording ops and sweeping back over them. Start reading at `recording`, then `sweep`."""
