"""The one error that users are meant to read."""


class UserError(ValueError):
    """Input or a setting that we cannot work with. The message names the cause and the cure."""
