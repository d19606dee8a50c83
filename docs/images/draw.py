"""Draw the pictures of docs/plots.md into this folder."""

from pathlib import Path

import numpy as np

from logitkit import plot

WORDS = ["mat", "sofa", "floor", "bed", "roof", "table", "moon", "idea"]
LOGITS = [3.0, 2.4, 1.9, 1.2, 0.6, 0.4, -0.8, -2.0]
SHARKS = [
    "great white shark, white shark, man-eater, Carcharodon carcharias",
    "tiger shark, Galeocerdo cuvieri",
    "hammerhead, hammerhead shark",
    "stingray",
]


def overconfident():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(5000, 10))
    return 2 * logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def main():
    zipf = -1.2 * np.log(np.random.default_rng(0).permutation(50_000) + 1)
    pictures = {
        "probabilities": plot.probabilities([2.5, 1.2, 0.3], ["cat", "dog", "fox"]),
        "temperatures": plot.temperatures(
            [2.0, 2.5, 0.1, -1.0], ["sofa", "mat", "roof", "moon"], temperatures=[0.2, 1, 3]
        ),
        "filtered": plot.filtered(LOGITS, WORDS, top_p=0.9),
        "long-row": plot.filtered(zipf, top_p=0.8),
        "long-names": plot.probabilities([3.1, 2.2, 1.0, -0.5], SHARKS),
        "tokens": plot.probabilities([2.0, 1.1, 0.6, 0.2], [" the", "the", " ", "\n"]),
        "reliability": plot.reliability(*overconfident()),
    }
    for name, ax in pictures.items():
        ax.figure.savefig(Path(__file__).with_name(f"{name}.png"), dpi=110)


if __name__ == "__main__":
    main()
