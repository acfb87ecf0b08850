"""Loops that are put together at random, and interrupted at random, end as they would have.

LOOP_SEEDS=1000 tries more.
"""

import os
import random

import pytest

from support import slow
from support.attempts import attempt, crash_at
from support.loops import STEPS, Recipe, Training

SEEDS, QUICK = (int(os.environ.get("LOOP_SEEDS", default)) for default in (12, 6))


@pytest.mark.parametrize("number", [number if number < QUICK else slow(number) for number in range(SEEDS)])
def test_interruptions_change_nothing(tmp_path, number):
    dice = random.Random(number)
    recipe = Recipe.draw(dice)
    stops = [dice.choice([step, step, crash_at(step)]) for step in sorted(dice.sample(range(STEPS - 1), 3))]

    def loop(at):
        return Training(recipe).run(at)

    unbroken = attempt(recipe.ranks, tmp_path / "unbroken", loop)
    attempts = [attempt(recipe.ranks, tmp_path / "broken", loop, stop) for stop in (*stops, None)]
    assert all(ending.error for endings in attempts[:-1] for ending in endings), (recipe, stops)
    assert [ending.value for ending in attempts[-1]] == [ending.value for ending in unbroken], (recipe, stops)
    assert [len(ending.value[1]["losses"]) for ending in unbroken] == [STEPS] * recipe.ranks
    assert [ending.log for ending in unbroken] == [[]] * recipe.ranks
