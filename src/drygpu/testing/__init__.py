"""The working parts of the pytest plugin, loaded only when there are virtual GPUs to test on."""
