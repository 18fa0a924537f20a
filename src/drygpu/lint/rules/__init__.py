"""One file for each kind of finding: the rule, its fix, and its examples, which the tests discover."""
