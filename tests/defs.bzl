"""Settings that the C++ tests share."""

# The code under test is optimised as it ships; the tests themselves only need to compile fast.
TEST_COPTS = [
    "-O0",
    "-U_FORTIFY_SOURCE",
]
