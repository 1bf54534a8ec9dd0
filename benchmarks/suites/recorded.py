"""The suites that have a results file each, so that a change re-measures only its own."""

import re

# The cases that each suite records. Its name starts with the device that it is for.
SUITES = {
    # To save time, most variants run on three graphs: with hubs, with short rows and with long.
    "gpu_attention": (
        r"attention/\w+/(\w+|\w+/(8x8|4x16)|(musae_github|usroads|bcsstk16)\w*/\w+)/b?float\d+$"
    ),
    "gpu_models": r"models/",
    "gpu_transformer": r"transformer/",
    "gpu_model": r"(training|patch|layer|wide|compiled|step)/",
    "gpu_aggregate": r"passing/aggregate/",
    "gpu_passing": r"passing/",
    "gpu_graph": r"graph/",
    "gpu_sparse": (
        r"sparse/(grad/(csr|segment|coo)|(forward|equal_indices|columns|other_pattern)/csr"
        r"|unsorted)/.*/(float32|bfloat16)"
    ),
    "gpu_segments": r"segments/",
    "gpu_building": r"building/",
    "gpu_product": r"product/",
    "gpu_dense": r"dense/|strided/softmax_grad/.*/(float32|bfloat16)",
    "gpu_drop_in": r"autograd/.*/(float32|bfloat16)",
    "gpu_sweep": r"sweep/.*/softmax_grad/.*/(float32|bfloat16)",
    "gpu_loss": r"loss/",
    "gpu_head": r"head/",
    "gpu_blocks": r"blocks/",
    "gpu_everyday": r"everyday/",
    "gpu_small": r"small/",
    "gpu_sizes": r"sizes/",
    "cpu_attention": r"attention/",
    "cpu_models": r"models/",
    "cpu_model": r"patch/",
    "cpu_passing": r"passing/",
    "cpu_sparse": r"sparse/\w+/\w+/(deg4|powerlaw|musae_github|usroads\w*)/",
    "cpu_dense": r"dense/",
    "cpu_loss": r"loss/",
    "cpu_head": r"head/",
    "cpu_blocks": r"blocks/",
    "cpu_everyday": r"everyday/",
    "cpu_small": r"small/",
    "cpu_sizes": r"sizes/",
}
# Samples for each contestant, and the seconds after which a slow peer gets no more.
SAMPLING = {"gpu": (9, 0.1), "cpu": (21, 1.0)}


def device_kind(suite: str) -> str:
    return suite.partition("_")[0]


def suite_of(case_name: str, kind: str) -> str | None:
    suites = (suite for suite in SUITES if device_kind(suite) == kind)
    return next((suite for suite in suites if re.match(SUITES[suite], case_name)), None)
