"""The player's one exception."""


class NotLowered(ValueError):
    """A graph has an operation that the player lacks."""

    def __init__(self, operation: str, detail: str = "") -> None:
        super().__init__(operation, detail)
        self.operation = operation
        self.detail = detail
        self.node: str | None = None  # its name in the outermost graph
        self.place = ""  # the line of a user's own code that made it

    def __str__(self) -> str:
        return f"the kernel cannot play TensorFlow's operation {self.operation} {self.detail}".rstrip() + self.place
