"""64 lengths from 2 s to 2 minutes, evenly spread over that range's logarithm, in a random order."""

import random

LENGTHS_S = random.Random(0).sample([2 * 60 ** (number / 63) for number in range(64)], 64)
