"""The one table of cases. Each is a call that logitkit and the plain code both take.

To add a function, give it rows here and a method of the same name in each module of `plain`.
"""

from dataclasses import dataclass, field

from benchmarks import inputs as i
from benchmarks.inputs import IGNORE, frozen, learned


@dataclass(frozen=True)
class Case:
    function: str
    arguments: tuple
    options: dict = field(default_factory=dict)
    variant: str = ""

    @property
    def name(self):
        return f"{self.function}:{self.variant}" if self.variant else self.function

    @property
    def is_head(self):
        return self.function.startswith("linear_")

    @property
    def takes_axis(self):
        return not self.is_head and self.function != "binary_cross_entropy"

    @property
    def differentiable_results(self):
        """How many of the results, from the first, have a gradient."""
        if self.function in ("sample", "filter_logits", "apply_penalties", "fit_temperature"):
            return 0
        return 2 if self.options.get("return_entropy") else 1


def cases(function, arguments, *variants, **always):
    """The bare call, and one case for each variant: a dict of options.

    In a variant, `arguments` replaces the positional ones, and `name` the name of the options.
    """
    yield Case(function, arguments, always)
    for variant in variants:
        options = {k: v for k, v in variant.items() if k not in ("name", "arguments")}
        name = variant.get("name", "+".join(options))
        yield Case(function, variant.get("arguments", arguments), always | options, name)


TEMPERATURE, WHERE = {"temperature": 0.8}, {"where": i.MASK}
ROW_TEMPERATURES = {"name": "row_temperatures", "temperature": i.ROW_TEMPERATURES}
LEARNED_TEMPERATURE = {"name": "learned_temperature", "temperature": learned(i.TEMPERATURE)}
PADDING = {"name": "padding_mask", "where": i.PADDING_MASK}
TOP_K, TOP_P, MIN_P = {"top_k": i.TOP_K}, {"top_p": 0.9}, {"min_p": 0.05}
CAPPED = {"logit_scale": 0.5, "softcap": 10.0}
SMOOTHING, Z_LOSS = {"label_smoothing": 0.1}, {"z_loss": 1e-2}
CLASS_WEIGHT, SAMPLE_WEIGHT = {"class_weight": i.CLASS_WEIGHTS}, {"sample_weight": i.ROW_WEIGHTS}
HEAD = (i.HIDDEN, i.WEIGHT)
TEACHER = (frozen(i.OTHER_HIDDEN), frozen(i.OTHER_WEIGHT))

TABLE = [
    cases(
        "softmax",
        (i.LOGITS,),
        TEMPERATURE,
        ROW_TEMPERATURES,
        LEARNED_TEMPERATURE,
        WHERE,
        PADDING,
        {"dtype": i.FLOAT32},
    ),
    cases("log_softmax", (i.LOGITS,), TEMPERATURE, WHERE, {"dtype": i.FLOAT32}),
    cases(
        "logsumexp",
        (i.LOGITS,),
        WHERE | {"keepdims": True},
        {"weights": i.ENTRY_WEIGHTS},
        {"weights": learned(i.SIGNED_WEIGHTS), "return_sign": True},
    ),
    cases(
        "cross_entropy",
        (i.LOGITS, i.LABELS),
        {"reduction": "none"},
        {"name": "ignore_index", "arguments": (i.LOGITS, i.SOME_LABELS)}
        | {"ignore_index": IGNORE, "reduction": "sum"},
        {"name": "probabilities", "arguments": (i.LOGITS, i.PROBABILITIES)},
        CLASS_WEIGHT,
        {"arguments": (i.LOGITS, i.SOME_LABELS), "ignore_index": IGNORE} | CLASS_WEIGHT,
        SAMPLE_WEIGHT,
        SMOOTHING,
        CLASS_WEIGHT | SMOOTHING,
        Z_LOSS,
        TEMPERATURE,
        LEARNED_TEMPERATURE,
        WHERE,
    ),
    cases(
        "log_prob",
        (i.LOGITS, i.LABELS),
        {"name": "several", "arguments": (i.LOGITS, i.SEVERAL_INDICES)},
        {"arguments": (i.LOGITS, i.SOME_LABELS), "ignore_index": IGNORE},
        TEMPERATURE | WHERE,
    ),
    cases("entropy", (i.LOGITS,), TEMPERATURE, WHERE),
    cases(
        "kl_divergence",
        (i.OTHER_LOGITS, i.LOGITS),
        {"name": "frozen_teacher", "arguments": (frozen(i.OTHER_LOGITS), i.LOGITS)} | TEMPERATURE,
        {"name": "shared_prior", "arguments": (i.LOGITS, i.PRIOR)},
        WHERE,
    ),
    cases(
        "binary_cross_entropy",
        (i.LOGITS, i.BITS),
        {"reduction": "none"},
        {"sample_weight": i.ENTRY_WEIGHTS},
        {"pos_weight": i.LAST_AXIS_WEIGHTS},
    ),
    cases(
        "fit_temperature",
        (i.LOGITS, i.INFORMED_LABELS),
        {"arguments": (i.LOGITS, i.SOME_INFORMED_LABELS), "ignore_index": IGNORE} | SAMPLE_WEIGHT,
        {"arguments": (i.PREDICTIONS, i.INFORMED_LABELS), "probabilities": True},
    ),
    cases("filter_logits", (i.LOGITS,), TOP_K, TOP_P, MIN_P | WHERE, **TEMPERATURE),
    cases(
        "sample",
        (i.LOGITS,),
        {"name": "greedy", "temperature": 0.0},
        TOP_K,
        TOP_P,
        MIN_P,
        TOP_K | TOP_P | MIN_P | TEMPERATURE,
        WHERE | {"step": 3},
        {"num_samples": 4},
        TOP_K | {"return_log_prob": True},
        seed=i.SEED,
    ),
    cases(
        "top_log_probs",
        (i.LOGITS, i.TOP_FEW),
        TEMPERATURE | WHERE,
        {"name": "two", "arguments": (i.LOGITS, 2)},
    ),
    cases(
        "apply_penalties",
        (i.LOGITS, i.HISTORY),
        {"presence": 0.5, "frequency": 0.2},
        {"prompt": i.PROMPT, "frequency": 0.2},
        {"arguments": (i.LOGITS, i.PADDED_HISTORY), "ignore_index": IGNORE},
        repetition=1.3,
    ),
    cases(
        "linear_cross_entropy",
        (*HEAD, i.LABELS),
        {"bias": i.BIAS, "chunk_size": i.CHUNK},
        CAPPED,
        {"arguments": (*HEAD, i.SOME_LABELS), "ignore_index": IGNORE, "reduction": "none"},
        CLASS_WEIGHT | SMOOTHING,
        SAMPLE_WEIGHT | Z_LOSS,
        TEMPERATURE | {"where": i.PADDING_MASK},
        {"return_argmax": True},
    ),
    cases(
        "linear_log_prob",
        (*HEAD, i.LABELS),
        {"return_entropy": True},
        {"return_argmax": True},
        {"name": "several", "arguments": (*HEAD, i.SEVERAL_INDICES)},
        {"bias": i.BIAS, "chunk_size": i.CHUNK} | CAPPED,
        {"arguments": (*HEAD, i.SOME_LABELS), "ignore_index": IGNORE, "return_entropy": True},
        TEMPERATURE | {"where": i.PADDING_MASK},
    ),
    cases(
        "linear_kl_divergence",
        (*TEACHER, *HEAD),
        {"p_bias": frozen(i.BIAS), "q_bias": i.BIAS, "chunk_size": i.CHUNK} | CAPPED,
        {"token_mask": i.SOME_TOKENS} | TEMPERATURE | {"where": i.PADDING_MASK},
    ),
]
CASES = {case.name: case for rows in TABLE for case in rows}
