"""The random stream in plain Python, written from its description."""

import math

WORD = 2**32
ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
BLOCK = 256


def threefry(key, counter):
    """Threefry-2x32-20."""
    schedule = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    a, b = (counter[0] + key[0]) % WORD, (counter[1] + key[1]) % WORD
    for index in range(20):
        shift = ROTATIONS[index % 8]
        a = (a + b) % WORD
        b = ((b << shift) % WORD | b >> (32 - shift)) ^ a
        if index % 4 == 3:
            group = index // 4 + 1
            a = (a + schedule[group % 3]) % WORD
            b = (b + schedule[(group + 1) % 3] + group) % WORD
    return a, b


def variate(key, position, level):
    a, b = threefry(key, (position, level))
    return -math.log1p(-min((a >> 1) * 2**-31 + ((b >> 1) + 0.5) * 2**-62, 1 - 2**-24))


def _race(masses, key, level):
    return max(range(len(masses)), key=lambda at: masses[at] / variate(key, at, level))


def draw(logits, seed, step=0, row=0, number=0, temperature=1.0):
    step_key = threefry((seed % WORD, seed // WORD), (step % WORD, step // WORD))
    key, top = threefry(step_key, (row, number)), max(logits)
    masses = [math.exp((value - top) / temperature) for value in logits]
    blocks = [masses[start : start + BLOCK] for start in range(0, len(masses), BLOCK)]
    block = _race([math.fsum(block) for block in blocks], key, 0)
    return block * BLOCK + _race(blocks[block], key, 1)
