"""A report in each of its forms: for a terminal, as JSON, as SARIF and as GitHub annotations."""
