"""Unique names for layers and values."""


class UniqueNames(set[str]):
    """The names that are taken."""

    def take(self, wanted: str, first_number: int = 2) -> str:
        """Take ``wanted``, or else ``wanted_N`` with the lowest number that is free."""
        name, number = wanted, first_number
        while name in self:
            name, number = f"{wanted}_{number}", number + 1
        self.add(name)
        return name
