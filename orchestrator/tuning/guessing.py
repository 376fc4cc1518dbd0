"""Asks Optuna for combinations of changes that may pay only together."""

import math
from typing import Any

import numpy as np
import optuna

from orchestrator.tuning.candidates import UNSET, Choice, Dimensions, Key
from orchestrator.tuning.screening import Screening


class Guesser:
    """Optuna's TPE sampler over the proved dimensions, each a categorical choice among its values and `UNSET`.

    It learns from every trial of the search, not only from its own guesses.
    """

    def __init__(self, dimensions: Dimensions, screening: Screening, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._dimensions = dimensions
        self._screening = screening
        self._distributions: dict[str, Any] = {
            dimension.name: optuna.distributions.CategoricalDistribution(range(UNSET, len(dimension.values)))
            for dimension in dimensions
            if dimension.proved
        }
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=0)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._told: set[Key] = set()

    def guess(self) -> list[Choice]:
        """Return the changes of a combination that looks promising, given all trials so far."""
        for key in (*self._screening.log_rates, *self._screening.failures):
            if key not in self._told:
                self._tell(key)
        asked = self._study.ask(self._distributions)
        # The search may alter the guess. So it is withdrawn here, and told later as it was really tried.
        self._study.tell(asked, state=optuna.trial.TrialState.FAIL)
        return [Choice(name, position) for name, position in asked.params.items() if position != UNSET]

    def was_tried(self, key: Key) -> bool:
        """Return whether this candidate had been timed, or had failed, before the latest `guess`."""
        return key in self._told

    def _tell(self, key: Key) -> None:
        """Give the sampler a candidate's mean rate, or zero if it failed."""
        self._told.add(key)
        positions = {}
        for dimension, position in zip(self._dimensions, key, strict=True):
            if dimension.proved:
                positions[dimension.name] = position
            elif position != UNSET:
                return  # It has an unproved change, and so lies outside the sampler's space.
        rate = 0.0
        if key not in self._screening.failures:
            rate = math.exp(np.mean(self._screening.log_rates[key]))
        trial = optuna.trial.create_trial(params=positions, distributions=self._distributions, value=rate)
        self._study.add_trial(trial)
