"""Keeps outcomes in a file, a JSON line each, so that a sweep can be run in parts or resumed."""

import json
from dataclasses import astuple

from tests.sweep.census import Symbol
from tests.sweep.outcome import Outcome


def append(path, check, setting, outcome):
    misses = [[*astuple(symbol), reason] for symbol, reason in outcome.misses.items()]
    fields = vars(outcome) | {"kernels": sorted(outcome.kernels), "misses": misses}
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps({"check": check, "setting": setting, "outcome": fields}) + "\n")


def read(path, check, setting):
    """The outcomes of that check by model type. Those from other versions or hardware do not count."""
    outcomes = {}
    for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else ():
        record = json.loads(line)
        if (record["check"], record["setting"]) == (check, setting):
            fields = record["outcome"]
            misses = {Symbol(*symbol): reason for *symbol, reason in fields["misses"]}
            outcomes[fields["model_type"]] = Outcome(**fields | {"kernels": set(fields["kernels"]), "misses": misses})
    return outcomes
