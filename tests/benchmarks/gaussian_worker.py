"""The benchmark worker on a small Gaussian, with a stopping rule that ignores elapsed time.

The trial for `CONTROL_SEED` is a negative control: its reference sds are 25% too large.
"""

import dataclasses
import json
import math
import sys

import numpy as np

from benchmarks.race import trials, worker
from benchmarks.targets.target import ReferenceMoments, make_target

SEED, CONTROL_SEED = 7, 8
MIN_ESS = 40_000  # The standard error is then 0.005, a sixth of `trials.TOLERANCE`.


def logdensity(x, mean, precision):
    return -0.5 * (x - mean) @ precision @ (x - mean)


def build_target():
    mean, covariance = np.array([3.0, -1.0]), np.array([[4.0, 0.6], [0.6, 0.25]])
    reference = ReferenceMoments(mean, np.sqrt(np.diag(covariance)))
    return make_target("gaussian", logdensity, (mean, np.linalg.inv(covariance)), reference)


class FixedEssTrial(trials.SpeedTrial):
    """Stops at `MIN_ESS`, whether or not the moments are within the tolerance."""

    def run_sampler(self, sampler, seed, chain_count):
        if seed == CONTROL_SEED:
            self.target = dataclasses.replace(self.target, sd=1.25 * self.target.sd)
        super().run_sampler(sampler, seed, chain_count)

    def _is_complete(self):
        return self.record["ess"] >= MIN_ESS


if __name__ == "__main__":
    trials._MIN_SAMPLING_SECONDS = 0
    worker._COMPILE_TIMEOUT_SECONDS = math.inf
    worker.SpeedTrial = FixedEssTrial
    worker.load_target = lambda name, data_directory: build_target()
    worker.run_job(json.loads(sys.argv[1]))
