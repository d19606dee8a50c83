"""The operands of a head's operation. Tokens lie along the first axis, or classes do."""

from typing import NamedTuple

from ..._core.operation import FLAG, Operand
from ..labels import LABELS
from ..loss_weights import Weights


class Head(NamedTuple):
    """The names of one head's operands, and of its logits in the row operation."""

    hidden: str
    weight: str
    bias: str
    scale: str
    softcap: str
    logits: str


P_HEAD = Head("x", "weight", "bias", "scale", "softcap", "x_logits")
Q_HEAD = Head("q_hidden", "q_weight", "q_bias", "q_scale", "q_softcap", "q")


def _layer(head: Head) -> dict[str, Operand]:
    per_class, one = Operand("class"), Operand("one")
    return {head.weight: per_class, head.bias: per_class, head.scale: one, head.softcap: one}


_COMMON = {
    "chunk_size": FLAG,
    **_layer(P_HEAD),
    "labels": LABELS,  # Where there are none, 0 or `SKIP` says whether a token counts.
    "mask_of_token": Operand("row", "index"),
}
LOSS_OPERANDS = {
    **_COMMON,
    **dict.fromkeys(Weights._fields, Operand("row")),
    "class_weight": Operand("class"),
}
KL_OPERANDS = {**_COMMON, Q_HEAD.hidden: Operand("list"), **_layer(Q_HEAD)}

_RECORDS = LOSS_OPERANDS | KL_OPERANDS
SHARED = ("where", *[name for name, record in _RECORDS.items() if not record.by_row])
"""Those that all tokens share. Any other array has one row a token."""
PER_CLASS = tuple(name for name, record in _RECORDS.items() if record.extent == "class")
