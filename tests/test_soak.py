import sys

from tests.support import python


def test_a_short_soak():
    printed = python("-m", "tests.soak", 100)
    assert ("10,000 runs" in printed, "refusals agree" in printed) == (True, True)
    assert ("every limit held" in printed) == (sys.version_info < (3, 14))
