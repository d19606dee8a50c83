"""The code that a user of each framework would write, under logitkit's names and options.

It is the quickest usual spelling: it checks nothing, handles no special value, and stays in
bfloat16 where the framework does.
"""

# What a mask leaves where -inf would make 0 * -inf a NaN.
VERY_LOW = -1e30
