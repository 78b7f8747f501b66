"""Keeps keys out of text that users pass on."""

import json
import os
import re

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)S?(?![A-Z])")


def without_secrets(text: str) -> str:
    """We print no secret variable, but other programs' errors, which we quote, may."""
    secrets = {name: value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name.upper())}
    names = {form: name for name, value in secrets.items() if len(value) >= 6 for form in _forms(value)}
    for form in sorted(names, key=len, reverse=True):  # one secret may hold another
        text = text.replace(form, f"<{names[form]}>")
    return re.sub(r"://([^/\s]+|[^/\s:]*:\S*?)@", "://<credentials>@", text)


def _forms(value: str) -> tuple[str, ...]:
    """As it is, and as Python and JSON quote it."""
    return value, repr(value)[1:-1], repr(os.fsencode(value))[2:-1], json.dumps(value)[1:-1]
