"""The stand-in for NVIDIA's apex. The `stand_ins` module gives its parts their real names."""
