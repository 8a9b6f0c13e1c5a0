"""The parts of a training step, for every framework."""

import enum

NAN, POS_INF, NEG_INF = 1, 2, 4


class Phase(enum.IntEnum):
    """As in records.proto."""

    INPUT = 1
    FORWARD = 2
    LOSS = 3
    BACKWARD = 4
    UPDATE = 5


class Subject(enum.IntEnum):
    """As in records.proto."""

    INPUT = 0
    INNER = 1
    OUTPUT = 2
    BUFFER = 3
    LOSS = 4
    FLOW = 5
    GRADIENT = 6
    WEIGHT = 7
    STATE = 8


def kinds_of(stats: list[float] | None) -> int:
    if stats is None:
        return 0
    return (stats[0] > 0) * NAN + (stats[1] > 0) * POS_INF + (stats[2] > 0) * NEG_INF
