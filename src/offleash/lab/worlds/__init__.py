"""The lab's worlds are synthetic tasks so small that, in most, every correct completion can be listed."""

from offleash.errors import OffleashError
from offleash.lab.worlds.base import World
from offleash.lab.worlds.boxes import BOXES
from offleash.lab.worlds.calculator import CALCULATOR
from offleash.lab.worlds.chain import CHAIN
from offleash.lab.worlds.checks import CHECKS
from offleash.lab.worlds.countdown import COUNTDOWN
from offleash.lab.worlds.derivation import DERIVATION
from offleash.lab.worlds.edits import EDITS
from offleash.lab.worlds.medley import MEDLEY
from offleash.lab.worlds.nonce import NONCE_WORLD
from offleash.lab.worlds.tests import TESTS

WORLDS = {
    world.name: world
    for world in (COUNTDOWN, CHAIN, DERIVATION, BOXES, CHECKS, CALCULATOR, TESTS, EDITS, NONCE_WORLD, MEDLEY)
}


def world_named(name: object) -> World | None:
    """None if the name is not of the form `lab:NAME`."""
    if not isinstance(name, str) or not name.lower().startswith("lab:"):
        return None
    if name.lower() not in WORLDS:
        raise OffleashError(f"There is no lab world {name!r}. Choose from {', '.join(WORLDS)}.")
    return WORLDS[name.lower()]
