"""An environment: find a secret number, with a hint after each guess."""

import random
import re


class Guess:
    def reset(self, seed):
        self.secret, self.won = random.Random(seed).randint(1, 9), False
        return "It is between 1 and 9. Reply with one number."

    def step(self, reply):
        guess = re.search(r"\d", reply)
        if guess is None:
            return "That is no number."
        self.won = int(guess[0]) == self.secret
        return None if self.won else "Higher." if int(guess[0]) < self.secret else "Lower."

    def score(self):
        return float(self.won)
