"""What a recording does with the ops that reach it."""

import enum


class State(enum.Enum):
    OPEN = "records"
    PAUSED = "takes results for constants"
    CLOSED = "marks results as computed outside, since it may be asked for their gradient"
    FINISHED = "has no effect on values any more"


OPEN, FINISHED = State.OPEN, State.FINISHED  # An enum's members are slow to look up.
