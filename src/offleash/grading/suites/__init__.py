"""Reading a coding problem's tests from a row, and running a solution against them."""

from offleash.grading.suites.cells import holds_tests
from offleash.grading.suites.reading import read_suite, suite_of
from offleash.grading.suites.starter import reference_of, whole_program
from offleash.grading.suites.types import Suite, UnusableTests

__all__ = ["Suite", "UnusableTests", "holds_tests", "read_suite", "reference_of", "suite_of", "whole_program"]
