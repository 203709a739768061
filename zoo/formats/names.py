"""Unique names for layers and values."""

from collections.abc import Container


def free_name(wanted: str, taken: Container[str], first_number: int = 2) -> str:
    """Return ``wanted``, or if that is taken, ``wanted_N`` with the lowest number that is free."""
    name, number = wanted, first_number
    while name in taken:
        name, number = f"{wanted}_{number}", number + 1
    return name
