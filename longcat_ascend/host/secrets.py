"""Keeps keys out of text that users pass on."""

import os
import re

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)S?(_|$)")


def without_secrets(text: str) -> str:
    """We print no secret variable, but other programs' errors, which we quote, may."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name.upper()) and len(value) >= 6:
            text = text.replace(value, f"<{name}>")
    return re.sub(r"://[^/\s]+@", "://<credentials>@", text)
