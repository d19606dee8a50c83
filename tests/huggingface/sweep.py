"""Patch every causal language model that can be made tiny, or those named, and count the fused.

The exit status is 1 if a patched model fails, or gets another loss or gradient.
"""

import collections
import sys
import warnings

import tiny
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from logitkit.transformers import patch

LEAST_FUSED = 120


def outcome(name):
    try:
        model = tiny.model(name)
        state = {key: value.clone() for key, value in model.state_dict().items()}
        expected = tiny.step(model)[1]
        assert all(value.isfinite().all() for value in expected.values())
    except Exception as error:
        return "does not train when tiny", repr(error)
    try:
        model.load_state_dict(state)  # Some forward passes update a buffer.
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "logitkit")
            output, found = tiny.step(patch(model))
        causes = [str(w.message) for w in caught if str(w.message).startswith("logitkit")]
        tiny.assert_same(found, expected)
        assert len(causes) == (output.logits is not None), causes
    except Exception as error:
        return "WRONG", repr(error)
    return ("keeps its own loss", causes[0]) if causes else ("fused", "")


def main(names):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for name in names or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict, detail = outcome(name)
        counts[verdict] += 1
        print(f"{name:28} {verdict}  {detail[:150]}", flush=True)
    print(f"Transformers {transformers.__version__}, {counts.total()} architectures:", dict(counts))
    return counts["WRONG"] > 0 or (not names and counts["fused"] < LEAST_FUSED)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
