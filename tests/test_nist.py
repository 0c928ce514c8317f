"""NIST's certified regressions, with default settings."""

import nist_problems as nist
import numpy as np
import pytest

import jaxgd

pytestmark = pytest.mark.usefixtures("reference_data")


@pytest.mark.parametrize("name", nist.MODELS)
def test_certified_values_from_both_starts_in_any_units(name):
    problem = nist.load(name)
    rng = np.random.default_rng(0)
    for start in problem.starts:
        f = jaxgd.fit(problem.model, problem.x, problem.y, start)
        assert f.success
        assert nist.digits(f.params, problem.params) >= 6
        if name != "Lanczos1":  # its residuals are at the level of rounding
            assert nist.digits(f.stderr, problem.stderr) >= 4
    for _ in range(3):
        scaled = problem.in_random_units(rng)
        for start in scaled.starts:
            f = jaxgd.fit(scaled.model, scaled.x, scaled.y, start)
            assert f.success
            assert scaled.is_solved(f.params, f.chi2)


def test_moved_starts():
    rng, solved = np.random.default_rng(1), []
    for problem in map(nist.load, nist.MODELS):
        starts = problem.moved_starts(rng, 50)
        y = np.broadcast_to(problem.y, (len(starts), len(problem.y)))
        f = jaxgd.fit_many(problem.model, problem.x, y, jaxgd.each(starts))
        solved.append(problem.is_solved(f.params, f.chi2))
    assert np.mean(solved) >= 0.93
