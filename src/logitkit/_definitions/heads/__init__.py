"""Operations on the logits of a linear head, which are never all held at once."""
