"""Every change to upstream that no public hook allows.

Each is safe to apply twice, leaves other models alone, and says why it exists and when it can go. Other models must
keep working on an upstream that a patch was not written for, so that is refused only when ours is loaded.
"""

from longcat_ascend.errors import UserError
from longcat_ascend.versions import ENGINE


def unsupported_upstream(missing: str) -> UserError:
    wanted = " and ".join(f"{package} {version}" for package, version in ENGINE.items())
    return UserError(f"longcat-ascend needs {missing}, which the installed release lacks. Install {wanted}.")
