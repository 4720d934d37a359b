"""Continuous batching and the server, on transformers' own scheduler and HTTP code.

`requests`, `memory` and `batch` are ours alone. `paged`, `manager` and `server` fit them to private hooks, so they are
imported only after `check_release`.
"""

import transformers

KNOWN_RELEASE = "5.27"


def check_release() -> None:
    if not transformers.__version__.startswith(f"{KNOWN_RELEASE}."):
        raise RuntimeError(
            f"serving from a packed cache needs transformers {KNOWN_RELEASE}, and this is {transformers.__version__}. "
            "The `serve` extra installs the right one"
        )
