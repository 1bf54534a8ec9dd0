"""Says what a case measures, in words that need no knowledge of the harness."""

import re

# The first name that fits is used. A `{}` in a name stands for one part, and the text numbers them.
_CASES = {
    "attention/{}/{}": "`{0}` on {1}",
    "attention/{}/{}/{}": "`{0}` on {1}, with {2}",
    "autograd/{}_widened/{}": "`{0}` with a float32 result on {1}",
    "autograd/{}/{}": "`{0}` on {1}",
    "blocks/{}/{}": "`{0}` on {1}",
    "building/{}/{}": "building a `Pattern` ({0}), {1}",
    "compiled/{}/{}": "three converted {0} layers under `torch.compile`, on {1}",
    "dense/{}/{}": "`{0}` on {1}",
    "dense/{}/{}/{}": "`{0}` on {1}, {2}",
    "everyday/grad/{}/{}": "`segment_softmax_grad` on {1} entries in {0}",
    "everyday/forward/{}/{}": "`segment_softmax`, forward only, on {1} entries in {0}",
    "everyday/ptr/{}/{}": "`segment_softmax` by `ptr` on {0} entries, {1}",
    "everyday/index/{}/{}/{}/{}": "`segment_softmax` by a {0} `index` {1}, on {2} entries, {3}",
    "everyday/rerouted/pyg_{}/{}": "PyG's `softmax` by `{0}` under `patch()`, on {1} elements",
    "everyday/rerouted/sparse_{}/{}": "`torch.sparse.{0}` under `patch()`, on {1} entries",
    "everyday/rerouted/{}/{}": "PyTorch's dense `{0}` under `patch()`, on {1} elements",
    "graph/{}/{}": "`segment_softmax` on {0}, {1}",
    "head/linear/mean/{}x{}x{}": "`linear_cross_entropy` on {0} tokens of width {1}, {2} classes",
    "head/linear/ignored/{}": "`linear_cross_entropy` on {0}, with most rows ignored",
    "head/linear/frozen/{}": "`linear_cross_entropy` on {0}, with a frozen weight",
    "head/linear/log_probs/{}": "`linear_token_log_probs` on {0}",
    "head/logits/capped_cross_entropy/{}": "`cross_entropy` with `softcap` and `z_loss` on {0}",
    "head/logits/divergence_{}/{}": "the {0} `softmax_divergence` on {1}",
    "head/logits/{}/{}": "`{0}` on {1}",
    "layer/{}/{}": "a converted {0} on {1}",
    "loss/gpt2": "a step of GPT-2 with `causal_lm_loss`",
    "loss/{}/{}": "`{0}` on {1}",
    "loss/{}/{}/{}": "`{0}` on {1}, {2}",
    "models/{}/{}": "a training step of a converted {0} on {1}",
    "passing/aggregate/{}/{}/{}": "`aggregate` by {0} of width {2} on {1}",
    "passing/layer/{}/{}": "a converted {0} on {1}",
    "passing/sizes/{}/{}/{}_{}": "a converted {0} of width {1} on {2} nodes and {3} edges",
    "passing/step/{}/{}": "three converted {0} layers on {1}",
    "patch/{}/{}/{}": "PyG's {0} of {2} under `patch()`, on {1}",
    "product/mv/{}": "`mv` of a CSR tensor that holds {0}",
    "product/mm/{}/{}": "`mm` of a CSR tensor that holds {0}, by {1} columns",
    "product/mm_step/{}/{}": "`mm` with gradients, of a CSR tensor that holds {0}, by {1} columns",
    "product/spmv/{}": "`spmm` by one column on a `Pattern` with {0}",
    "product/{}/{}/{}": "`{0}` of {2} on a `Pattern` with {1}",
    "segments/grad/{}/{}/{}": "`segment_softmax_grad` on {1} elements in {0}, {2}",
    "segments/forward/{}/{}/{}": "`segment_softmax`, forward only, on {1} elements in {0}, {2}",
    "sizes/{}/{}_{}/{}_{}": "a converted {0} from {1} features to {2}, on {3} nodes and {4} edges",
    "small/{}/{}": "`{0}` on {1}",
    "sparse/mv/{}/{}": "`mv` of {0} that holds {1}",
    "sparse/mm_step/{}/{}": "`mm` and its gradients for {0} that holds {1}",
    "sparse/unsorted/index/{}/{}": "`segment_softmax` by a shuffled `index` of {0}, {1}",
    "sparse/forward/{}/{}/{}": "the softmax of {0} with {1}, {2}",
    "sparse/grad/{}/{}/{}": "the softmax gradient of {0} with {1}, {2}",
    "sparse/columns/{}/{}/{}": "the softmax gradient along the columns of {0} with {1}, {2}",
    "sparse/equal_indices/{}/{}/{}": (
        "the softmax gradient of {0} with {1}, {2}, from a gradient with its own indices"
    ),
    "sparse/other_pattern/{}/{}/{}": (
        "the softmax gradient of {0} with {1}, {2}, from a gradient of another pattern"
    ),
    "step/{}/{}": "converted {0} layers on {1}",
    "strided/{}/{}/{}": "`{0}` on {1}, {2}",
    "sweep/{}/{}/{}": "`{1}` on {2}",
    "training/gat/{}": "an epoch of a two-layer GAT on {0}",
    "transformer/{}": "a step of a converted {0}",
    "wide/{}/{}/{}": "a converted {0} of {2} on {1}",
}
# The words for a whole part of a name. Any other part is shown as it is.
_PARTS = {
    r"(\w+Conv)": r"`\1`",
    r"(\w+Conv)\+edges": r"`\1` with edge features",
    r"(\w+Conv)\+max": r'`\1(aggr="max")`',
    r"csr": "a CSR tensor",
    r"coo": "a COO tensor",
    r"segment": "plain values",
    r"(?:deg|uniform)(\d+)": r"rows of about \1 entries",
    r"powerlaw": "rows on a power law",
    r"powerlaw(\d+)": r"rows on a power law with a mean of about \1",
    r"skewed": "the generated power-law graph",
    r"musae_github": "the `musae_github` graph",
    r"cora_sized": "a graph of Cora's size",
    r"star": "one very long row among short ones",
    r"star_(\w+)": r"a graph with one very long \1",
    r"molecules": "a new batch of molecules",
    r"sampled": "a new sampled subgraph",
    r"window(\d+)": r"a sliding window over \1 tokens",
    r"counted": "with `num_nodes`",
    r"uncounted": "without `num_nodes`",
    r"channels_last": "channels last",
    r"(row|column)_major": r"stored by \1s",
    r"transposed_grad": "with a transposed gradient",
    r"(scalar|row)_grad": r"with a gradient expanded from a \1",
}


def _words(part: str) -> str:
    if part.isdigit():
        return f"{int(part):,}"
    for pattern, words in _PARTS.items():
        if match := re.fullmatch(pattern, part):
            return match.expand(words)
    return part


def describe(case_name: str) -> str:
    """Shapes, heads and the dtype are left for the table to spell out."""
    name, _, dtype = case_name.rpartition("/")
    for pattern, text in _CASES.items():
        if match := re.fullmatch(pattern.replace("{}", "([^/]+)"), name):
            return f"{text.format(*map(_words, match.groups()))}, {dtype}"
    raise ValueError(f"{case_name} has no description in {__name__}")
