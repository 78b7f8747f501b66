from longcat_ascend.serving.chat.markers import CALL, CALL_END, KEY, KEY_END, VALUE, VALUE_END


def written(name, /, **arguments):
    """A call as the model writes it."""
    lines = "".join(f"{KEY}{key}{KEY_END}\n{VALUE}{value}{VALUE_END}\n" for key, value in arguments.items())
    return f"{CALL}{name}\n{lines}{CALL_END}\n"
