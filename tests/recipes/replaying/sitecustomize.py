"""With this folder on its path, a recipe's process replays its layers on emulated graphs."""

from tests.support.activation import ignore_speed_thresholds
from tests.support.graphs import forced_replay

ignore_speed_thresholds()
_replaying = forced_replay()
_replaying.__enter__()
