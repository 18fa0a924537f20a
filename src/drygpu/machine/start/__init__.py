"""Building the core and giving a process its devices. Importing these modules does not import torch."""
