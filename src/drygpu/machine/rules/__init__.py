"""What CUDA accepts and refuses: derived from torch's operator table, with tables of the exceptions."""
