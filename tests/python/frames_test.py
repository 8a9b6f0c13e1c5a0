"""Reading the variables of the job's frames leaves no mark on them."""

import argparse
import sys
import weakref

import pytest

from summaryd._watch.variables import variables_of


def read():
    return variables_of(sys._getframe(1))


def with_locals(rate):
    config = locals()
    rate = 2
    read()
    return config


def with_vars(rate):
    config = vars()
    del rate
    read()
    return config


@pytest.mark.parametrize("job", [with_locals, with_vars])
def test_the_jobs_dict_of_its_variables_stays_as_it_was(job):
    assert job(1) == {"rate": 1}


def test_a_dict_that_a_callee_took_from_the_frame_is_not_emptied():
    def callers_variables():
        return sys._getframe(1).f_locals

    def job(rate):
        config = callers_variables()
        read()
        return config["rate"]

    assert job(1) == 1


def test_variables_are_read_and_not_kept_alive():
    def job():
        args = argparse.Namespace(rate=1)
        seen = vars(args)["rate"], read()["args"] is args
        reference = weakref.ref(args)
        del args
        return seen, reference()

    assert job() == ((1, True), None)
