"""The operands of a head's operation. Tokens lie along the first axis, or classes do."""

from typing import NamedTuple

from ..._core.operation import FLAG, Operand
from ..labels import LABELS, TOKENS
from ..loss_weights import Weights
from .method import Method


class Head(NamedTuple):
    """The names of one head's operands."""

    hidden: str
    weight: str
    bias: str
    scale: str
    softcap: str
    logits: str
    grad: str
    """What a row operation calls the gradient of this head's logits."""


P_HEAD = Head("x", "weight", "bias", "scale", "softcap", "logits", "grad_x")
Q_HEAD = Head("q_hidden", "q_weight", "q_bias", "q_scale", "q_softcap", "q_logits", "grad_q")


def _layer(head: Head) -> dict[str, Operand]:
    per_class, one = Operand("class"), Operand("one")
    return {head.weight: per_class, head.bias: per_class, head.scale: one, head.softcap: one}


_COMMON = {
    **dict.fromkeys(Method._fields, FLAG),
    **_layer(P_HEAD),
    "labels": LABELS,  # Where there are none, 0 or `SKIP` says whether a token counts.
    # One column for each distinct mask, and each token's column. Broadcast over the tokens, a mask
    # would be as large as the logits.
    "masks": Operand("class", "bool"),
    "mask_of_token": Operand("row", "index"),
}
LOSS_OPERANDS = {
    **_COMMON,
    **dict.fromkeys(Weights._fields, Operand("row")),
    "class_weight": Operand("class"),
}
PICK_OPERANDS = {**_COMMON, "tokens": TOKENS}
KL_OPERANDS = {**_COMMON, Q_HEAD.hidden: Operand("list"), **_layer(Q_HEAD)}

_RECORDS = LOSS_OPERANDS | PICK_OPERANDS | KL_OPERANDS
SHARED = tuple(name for name, record in _RECORDS.items() if not record.by_row)
"""Those that all tokens share. Any other array has one row a token."""
PER_CLASS = tuple(name for name, record in _RECORDS.items() if record.extent == "class")
