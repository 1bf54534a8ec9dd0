"""An operator on sparse tensors copies their indices, and must still keep its share of the limit.

`shares.json` holds the percentages that release 0.3.0, which made no copy, recorded on an H100.
"""

import json
from pathlib import Path

from benchmarks.harness.case import Target

_PERCENTAGES: dict[str, float] = json.loads(Path(__file__).with_suffix(".json").read_text())


def released_share(case_name: str) -> Target:
    return Target(_PERCENTAGES.get(case_name))
